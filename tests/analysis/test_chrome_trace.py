"""`run.save_trace`, in Chrome's format."""

import json
from itertools import groupby, pairwise

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.programs import failure


def overlap_and_hang():
    DistributedDataParallel(torch.nn.Linear(2, 1))(torch.ones(1, 2)).sum().backward()
    for work in [dist.all_reduce(torch.ones(size), async_op=True) for size in (7, 8, 9)]:
        work.wait()
    dist.recv(torch.ones(1), 1 - dist.get_rank())


def test_each_rank_is_a_process_whose_slices_never_overlap_on_a_track(tmp_path):
    run = failure(overlap_and_hang).run
    run.save_trace(tmp_path / "run.json")
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert list(names.values()) == ["rank 0", "rank 1"]
    assert list(tracks.values()).count("communication 3") == 2

    slices = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["tid"], e["ts"]))
    assert len(slices) == sum(map(len, run.trace + run.spans))
    for _, track in groupby(slices, key=lambda e: e["tid"]):
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(track))
    assert {e["name"] for e in slices if tracks[e["tid"]] == "phases"} == {"forward", "backward"}
    stuck = [e for e in slices if e["name"] == "recv (never finished)"]
    assert len(stuck) == 2 and all(e["dur"] > 0 and "dist.recv" in e["args"]["line"] for e in stuck)

    with pytest.raises(ValueError, match=r"\.json"):
        run.save_trace(tmp_path / "train.py")
