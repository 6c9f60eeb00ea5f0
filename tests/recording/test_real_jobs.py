"""Real ranks under torchrun's real agents, which are forked to save their start."""

import contextlib
import json
import threading

import pytest

from ddplab.torchrun import TorchrunError, torchrun
from ddplab.trace.record_folder import list_folder
from ddplab.trace.record_format import LARGEST_FILE
from tests.recording.records import JOB, explained
from tests.waiting import wait_until


@pytest.fixture
def records(tmp_path):
    return tmp_path / "the records"


@pytest.fixture
def job(tmp_path, records):
    entry = tmp_path / "entry.py"
    entry.write_text("from ddplab.record import main\nmain()\n")

    def run(*args, script=JOB, fails=True, **options):
        with pytest.raises(TorchrunError) if fails else contextlib.nullcontext():
            return torchrun(entry, "--to", records, script, *args, quiet=True, **options)

    return run


def lines(report):
    return {tuple(row["ranks"]): row["code"] for row in report["diagnosis"]["evidence"]}


def test_a_restart_and_a_second_job_get_files_of_their_own(job, records, tmp_path):
    job("raise", max_restarts=1, fails=False)
    before = {path: path.read_bytes() for path in records.iterdir()}
    job("drift", fails=False)
    assert len(before) == 4 and all(path.read_bytes() == data for path, data in before.items())

    failed, restarted = (explained(records, "--attempt", number) for number in (0, 1))
    assert failed["diagnosis"]["cause"] == "Rank 1 raised KeyError: 'label'"
    assert (restarted["diagnosis"], restarted["findings"]) == (None, [])
    assert "Finished: ranks 0 and 1." in restarted["notes"]
    latest = explained(records, "--strict", "--trace", tmp_path / "trace.json")
    assert [finding["kind"] for finding in latest["findings"]] == ["replicas-diverged"]
    assert latest["exit_code"] == 1
    assert explained(records, "--strict", "--allow=replicas-diverged")["exit_code"] == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "backward" for event in events) == 10


@pytest.mark.slow
def test_a_killed_rank_is_told_from_the_peers_that_followed_it(job, records):
    job("kill", nproc_per_node=3)
    found = explained(records)["diagnosis"]
    assert (found["kind"], found["ranks"]) == ("died", [1])
    assert "SIGKILL" in found["advice"]


@pytest.mark.slow
def test_a_crash_has_its_signal_and_line(job, records):
    job("segfault")
    report = explained(records)
    assert lines(report) == {(1,): "ctypes.string_at(0)"}
    assert "SIGSEGV" in report["text"]


@pytest.mark.slow
def test_the_cause_of_gloos_timeout_is_the_hang_before_it(job, records, tmp_path):
    job("deadlock", 3, nproc_per_node=3)
    found = explained(records, "--timeline", tmp_path / "hang.png")["diagnosis"]
    assert (found["kind"], found["ranks"]) == ("deadlock", [0, 1, 2])
    assert (tmp_path / "hang.png").read_bytes().startswith(b"\x89PNG")

    job("spin", 3, nproc_per_node=3)
    report = explained(records)
    assert (report["diagnosis"]["kind"], report["diagnosis"]["ranks"]) == ("timeout", [1])
    assert "# spinning" in lines(report)[1,] and "backward()" in lines(report)[0, 2]


@pytest.mark.slow
def test_a_long_job_is_healthy_while_it_runs_and_keeps_its_start_and_its_end(job, records):
    running = threading.Thread(
        target=job, args=("drift deadlock", 8, 1600), kwargs={"timeout": 200}
    )
    running.start()
    try:
        wait_until(lambda: records.exists() and len(list(records.iterdir())) == 2)
        reports = []
        while running.is_alive():
            reports.append(explained(records, "--patience=600"))
    finally:
        running.join()
    reports.append(explained(records))
    for report in reports:  # whatever the moment, the one hang that is found is the real one
        assert not report["diagnosis"] or all(
            "all_reduce" in line for line in lines(report).values()
        )
    assert reports[-1]["diagnosis"]["kind"] == "deadlock"
    assert "drifted apart after step 1" in reports[-1]["findings"][0]["cause"]
    assert any("Only the first and the latest calls" in note for note in reports[-1]["notes"])
    assert all(path.stat().st_size < LARGEST_FILE / 8 for path in records.iterdir())


@pytest.mark.slow
def test_a_job_goes_on_when_its_files_can_grow_no_more(job, records, tmp_path):
    script = tmp_path / "limited.py"
    script.write_text(
        "import resource, runpy\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))\n"
        f"runpy.run_path({str(JOB)!r}, run_name='__main__')\n"
        "print('trained')\n"
    )
    (attempt,) = job("none", 600, 60, script=script, fails=False).attempts
    assert [output.strip() for output in attempt.output] == ["trained"] * 2
    assert all(errors.count("goes on unrecorded") == 1 for errors in attempt.errors)
    assert len(list_folder(records).attempts) == 1
    report = explained(records)
    assert report["diagnosis"] is None
    assert "ranks 0 and 1 is cut short" in report["text"] and "File too large" in report["text"]
