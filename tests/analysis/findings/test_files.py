"""Ranks that overwrite one file, and ranks that read one too soon."""

import gzip
import json
import os
import pickle
import time
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist

from ddplab import LaunchError, launch
from tests.analysis.findings.training import findings_of, lines_of, wrapped
from tests.programs import failure, run_case


def test_every_rank_saves_its_own_predictions():
    try:
        run = run_case("all_ranks_one_file")
    except LaunchError as error:  # the writes may really mix, and the load then fails
        run = error.run
    (finding,) = findings_of(run)
    assert (finding.kind, finding.level) == ("file-overwritten", "bug")
    assert "all_ranks_one_file.py:21" in str(finding)


def with_open(path, value):
    with open(path, "w") as file:
        json.dump(value, file)


def with_torch_and_a_file(path, value):
    with open(path, "wb") as file:
        torch.save({"score": torch.tensor(value)}, file, _use_new_zipfile_serialization=False)


def with_rename(path, value):
    torch.save(value, own := f"{path}.{dist.get_rank()}")
    os.replace(own, path)


WRITERS = [
    with_open,
    with_torch_and_a_file,
    with_rename,
    lambda path, value: Path(path).write_text(str(value)),
    lambda path, value: open(path, "wb").write(bytes([value])),  # noqa: SIM115
    lambda path, value: numpy.save(path, numpy.full(3, value)),
    lambda path, value: numpy.savez(path, scores=numpy.full(3, value)),
    lambda path, value: numpy.savetxt(path, numpy.full(3, value)),
    lambda path, value: torch.save(torch.full((3,), value), f"{path}é"),
]


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (3, 6))]
)
def test_each_way_to_write(first, tmp_path):
    def main():
        for number, write in enumerate(WRITERS[first : first + 3]):
            write(tmp_path / f"equal{number}", 7)
            write(tmp_path / f"unequal{number}", dist.get_rank())

    found = findings_of(launch(main))
    assert [(finding.kind, finding.level) for finding in found] == [("file-overwritten", "bug")] * 3
    assert all("`unequal" in finding.cause for finding in found)


def test_ranks_on_different_nodes_may_have_a_folder_each(tmp_path):
    run = launch(lambda: with_open(tmp_path / "score", dist.get_rank()), nodes=2)
    (finding,) = findings_of(run)
    assert finding.level == "caution" and "if the folder is shared" in finding.advice


def test_writes_that_lose_nothing_and_files_that_behave_as_ever(tmp_path):
    def main():
        rank, shared = dist.get_rank(), tmp_path / "shared"
        for path, mode in ((os.devnull, "w"), (tmp_path / "log", "a"), (tmp_path / f"{rank}", "w")):
            with open(path, mode) as file:
                print(rank, file=file)
        torch.save(wrapped()[0].state_dict(), tmp_path / "model.pt")
        for turn in range(2):
            if turn == rank:
                with_open(shared, rank)
            dist.barrier()
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        with_open(shared, rank)
        if rank == 0:
            dist.send(torch.ones(1), 1)

        own = tmp_path / f"own{rank}"
        open(own, "w").write("closed when dropped")  # noqa: SIM115
        assert own.read_text() == "closed when dropped"
        with gzip.open(own, "wt") as file:
            file.write("packed")
        assert gzip.decompress(own.read_bytes()) == b"packed"

        class Reader:
            opener = open

        Reader().opener(own).close()
        assert pickle.loads(pickle.dumps([open, torch.save])) == [open, torch.save]
        pickle.loads(pickle.dumps(os.replace))(own, own)

    run = launch(main)
    assert findings_of(run) == []
    assert any("overwrite" in text for text in run.checked)


@pytest.mark.slow
def test_a_load_with_no_barrier_after_the_save():
    with pytest.raises(LaunchError) as caught:
        run_case("load_before_saved")
    diagnosis = caught.value.diagnosis
    assert findings_of(caught.value.run) == []
    assert "Rank 0 writes `best-" in diagnosis.advice and "barrier is missing" in diagnosis.advice
    assert lines_of(diagnosis)[-1].startswith("torch.save(")


@pytest.mark.parametrize("read", [torch.load, lambda path: json.loads(path.read_text())])
def test_a_half_written_file(read, tmp_path):
    def main():
        path, has_read = tmp_path / "result", tmp_path / "has read"
        if dist.get_rank() == 0:
            with open(path, "w"):
                while not has_read.exists():
                    time.sleep(0.01)
            return
        while not path.exists():
            time.sleep(0.01)
        try:
            read(path)
        finally:
            has_read.touch()

    error = failure(main)
    assert "half-written" in error.diagnosis.advice and error.run.unwatched == []


def test_a_barrier_is_not_blamed_where_there_is_one(tmp_path):
    def main():
        if dist.get_rank() == 0:
            (tmp_path / "result").write_text("no JSON")
        dist.barrier()
        json.loads((tmp_path / "result").read_text())

    for program in (main, lambda: torch.load(tmp_path / "nobody writes this")):
        diagnosis = failure(program).diagnosis
        assert "barrier" not in diagnosis.advice and not diagnosis.provisional
