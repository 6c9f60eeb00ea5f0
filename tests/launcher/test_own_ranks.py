"""`ddplab run`, on scripts that start their ranks themselves."""

import pytest

from tests.launcher.scripts import CASES, reported

HEAD = """
import os, sys, time, psutil, torch, torch.distributed as dist, torch.multiprocessing as mp

def join(rank, size=2, port=12355):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
    dist.init_process_group("gloo", rank=rank, world_size=size)

def forked(work, count=2):
    mp.start_processes(work, nprocs=count, start_method="fork")

def by_hand(work, order=(0, 1), method="fork"):
    processes = [mp.get_context(method).Process(target=work, args=(rank,)) for rank in order]
    for process in processes:
        process.start()
    return processes
"""


def test_the_script_runs_once_and_each_group_of_its_children_is_watched(tmp_path):
    source = f"""{HEAD}
def add(rank):
    value = torch.tensor(rank + 1)
    dist.all_reduce(value)
    sockets = psutil.Process().net_connections()
    print(value.item(), {{s.laddr.ip for s in sockets if s.status == "LISTEN"}})

def by_env(rank):
    join(rank, 3), add(rank)

def by_tcp(rank):
    dist.init_process_group("gloo", "tcp://0.0.0.0:23456", rank=rank, world_size=2), add(rank)

def by_file(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    add(rank)

def hang(rank):
    join(rank)
    if rank == 1:
        dist.barrier()

print("once", "RANK" in os.environ)
with mp.get_context("fork").Pool(1) as pool:
    print(pool.map(abs, [-4]))
forked(by_env, 3)
for work in (by_tcp, by_file):
    for process in by_hand(work, order=(1, 0)):
        process.join()
forked(hang)
print("never")
"""
    report, out, err = reported(tmp_path, source, "train.py")
    sums = [(0, 6), (1, 6), (2, 6), *[(0, 3), (1, 3)] * 2]
    lines = [f"[rank {rank}] {total} {{'127.0.0.1'}}" for rank, total in sums]
    assert sorted(out.splitlines()) == sorted(["once False", "[4]", *lines])
    assert "starts its own ranks (train.py:9)" in err
    assert "rank 1 waits for rank 0, which has already returned" in err
    assert report["diagnosis"]["evidence"][1]["code"] == "dist.barrier()"
    assert "group 1 of 4: 1 collective, matched in op, shape and dtype on 3 ranks" in err


@pytest.mark.slow
def test_fresh_children_get_findings_and_simulated_gpus(tmp_path):
    source = (CASES / "missing_set_epoch.py").read_text() + HEAD
    source += """
GPUS = torch.cuda.device_count()

def work(rank):
    torch.cuda.set_device(rank)
    join(rank, GPUS)
    main()

if __name__ == "__main__":
    mp.spawn(work, nprocs=GPUS)
    print("after", GPUS)
"""
    options = ("--simulated-gpus", "2", "--strict", "-n", "2", "--timeline", "run.png")
    report, out, err = reported(tmp_path, source, *options, "train.py")
    assert out.count("after 2") == 1
    assert (report["exit_code"], report["diagnosis"], report["simulated_gpus"]) == (1, None, 2)
    assert "epoch-repeats" in [finding["kind"] for finding in report["findings"]]
    assert "simulated" in err.splitlines()[0]
    assert "on simulated GPUs" in err
    assert (tmp_path / "run.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "begin", "kind", "words"),
    [
        ("1 / (rank - 1), join(rank)", "forked(work)", "exception", "Rank 1 raised ZeroDiv"),
        ("rank and join(rank)", "by_hand(work)", "deadlock", "rank 1 waits for rank 0"),
        (
            "join(rank), rank and os._exit(7), dist.barrier()",
            "forked(work)",
            "died",
            "rank 1  exited with code 7",
        ),
        ("join(rank, port=2000 + rank)", "forked(work)", "exception", "would never meet"),
        ("join(rank, 4)", "forked(work)", "exception", "nprocs=2"),
        ("join(rank)", "forked(work), {}['lr']", "exception", "main process raised KeyError"),
        (
            "join(rank), dist.barrier()",
            "by_hand(work, [1]), join(0), dist.broadcast(torch.ones(1), 0), time.sleep(600)",
            "mismatch",
            "rank 1  barrier",
        ),
    ],
)
def test_a_failure_is_explained(tmp_path, work, begin, kind, words):
    report, _, err = reported(tmp_path, f"{HEAD}\ndef work(rank):\n    {work}\n{begin}", "train.py")
    assert report["diagnosis"]["kind"] == kind
    assert words in err


@pytest.mark.slow
def test_ranks_that_the_source_hides_are_refused_with_the_option_that_runs_them(tmp_path):
    source = f"{HEAD.partition('def forked')[0]}\ngetattr(mp, 'start_processes')"
    source += "(join, nprocs=2, start_method='fork')"
    report, _, _ = reported(tmp_path, source, "-n", "1", "train.py")
    assert "ddplab run --own-ranks" in report["diagnosis"]["cause"]
    report, _, _ = reported(tmp_path, source, "--own-ranks", "train.py")
    assert (report["exit_code"], report["world_size"], report["group_formed"]) == (0, 2, True)
