"""The encoding of records, the bound on a rank's file, and files of format 1."""

import dataclasses
import importlib
import json
import os
import pkgutil
import random
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ddplab.trace
from ddplab.trace.encoding import UnknownRecord, from_json, record_types, to_json
from ddplab.trace.events import Group, SourceLine, Unwatched
from ddplab.trace.observations import Checksums, Observation, Wrapped
from ddplab.trace.record_format import LARGEST_FILE
from ddplab.trace.record_reader import read_record
from tests.recording.records import MadeUpRank, explained

FROZEN = {
    kind
    for module in pkgutil.iter_modules(ddplab.trace.__path__, "ddplab.trace.")
    for kind in vars(importlib.import_module(module.name)).values()
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen
}
FORMAT_1 = Path(__file__).with_name("format_1")
MODEL = (Group("0", (0,)), 1)


def examples(kind):
    """Every field is filled, those with defaults too."""
    return st.builds(kind, **dict.fromkeys(typing.get_type_hints(kind), ...))


@pytest.mark.parametrize("kind", sorted(FROZEN, key=str), ids=lambda kind: kind.__name__)
@settings(derandomize=True, deadline=None, max_examples=5, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_every_frozen_dataclass_comes_back_as_it_was(kind, data):
    assert record_types()[kind.__name__] is kind
    written = to_json(value := data.draw(examples(kind)))
    back = from_json(json.loads(json.dumps(written)))
    assert back == value or ("NaN" in json.dumps(written) and repr(back) == repr(value))


def test_nothing_else_is_constructed_and_new_fields_are_passed_over():
    for name in ("RecordSender", "Path", "os.system", "RankRecord"):
        with pytest.raises(UnknownRecord):
            from_json({name: {}})
    line = {"SourceLine": {"file": "a", "line": 1, "text": "", "column": {"Later": {}}}}
    assert from_json(line) == SourceLine("a", 1, "")
    with pytest.raises(TypeError):
        to_json(Path())


def test_a_file_is_bounded_and_keeps_the_first_the_latest_and_the_rare(tmp_path):
    rank, rng = MadeUpRank(tmp_path, 0, 1), random.Random(0)
    for step in range(2500):
        rank.call(common_shapes=((step,),) * 40)
        rank.send(Checksums(MODEL, (step, 0), tuple(range(step, step + 50)), step))
        if step % 100 == 0:
            rank.send(Wrapped(MODEL, (rng.randbytes(1 << 20).hex(),)))
    rank.send(Unwatched("data", "KeyError"))
    rank.end()
    record = read_record(rank.path)
    assert rank.path.stat().st_size <= LARGEST_FILE and not (record.cut or record.damaged)
    assert (record.first[0].position, record.latest[-3].common_shapes[0]) == (1, (2499,))
    seen = list(record.observations())
    steps = [each.steps for each in seen if isinstance(each, Checksums)]
    assert steps[:100] == list(range(100)) and steps[-1] == 2499 and steps == sorted(steps)
    assert seen[-1] == Unwatched("data", "KeyError")
    assert record.pulse.left_out == ("Checksums", "Wrapped")


def test_a_batch_is_one_write_and_an_unwritable_observation_ends_only_its_kind(
    tmp_path, monkeypatch
):
    rank, writes, pwrite = MadeUpRank(tmp_path, 0, 1), [], os.pwrite
    rank.send(Observation())
    rank.call()
    monkeypatch.setattr(os, "pwrite", lambda *args: writes.append(args) or pwrite(*args))
    for _ in range(1000):
        rank.call()
    assert len(writes) == 2000  # the start of a wait goes with its end


def test_a_short_reading_never_begins_within_the_last_batches(tmp_path):
    rank = MadeUpRank(tmp_path, 0, 1)
    for step in range(2000):
        rank.call(wait=False)
        if step > 1500 and step % 25 == 0:
            assert 60 <= len(read_record(rank.path, 60).latest) < 600


def test_a_signal_handler_may_send_in_the_middle_of_a_write(tmp_path, monkeypatch):
    rank, pwrite = MadeUpRank(tmp_path, 0, 1), os.pwrite

    def interrupted(*args):
        monkeypatch.setattr(os, "pwrite", pwrite)
        rank.send(Unwatched("sent by", "the handler"))
        return pwrite(*args)

    monkeypatch.setattr(os, "pwrite", interrupted)
    rank.call()
    rank.end()
    record = read_record(rank.path)
    assert len(record.first) == 3 and [seen.part for seen in record.observations()] == ["sent by"]


def test_files_of_format_1_are_still_explained(tmp_path):
    """A real job wrote them. Never write them again to make this pass."""
    (tmp_path / "records").symlink_to(FORMAT_1)
    report = explained(tmp_path / "records")
    assert (report["diagnosis"]["kind"], report["diagnosis"]["ranks"]) == ("deadlock", [0, 1])
    assert [finding["kind"] for finding in report["findings"]] == ["replicas-diverged"]
    assert not any(
        "damaged" in note or "cut" in note or "newer" in note for note in report["notes"]
    )


def test_explaining_imports_no_torch():
    code = (
        "import atexit, sys; from ddplab.cli import app\n"
        "atexit.register(lambda: print('torch' in sys.modules)); app()"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "explain", FORMAT_1], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "False\n") and "Deadlock" in done.stderr
