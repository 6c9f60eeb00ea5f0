"""What lesson 10 says about PyTorch without showing it, and what must hold for any timings."""

import copy
import json
import math
import os
import time
from itertools import pairwise

import matplotlib.pyplot as plt
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.profiler import ProfilerActivity, profile

from ddpgrade import check
from ddpgrade.checking.registry import find
from ddpgrade.kit import Trial, Wrong
from ddplab import LaunchError, launch
from ddplab.plots.performance import draw_forecast, draw_link, draw_steps
from ddplab.trace.events import DDP_BUCKET_REBUILD
from tests.lessons.timing_cells import fixtures_for
from tests.masters.lessons import answers_module

pytestmark = pytest.mark.lessons

answers = answers_module("10_performance")
timing_cells, cell = fixtures_for("10_performance")


def test_every_rank_times_six_steps(cell):
    assert [sum(seconds > 0 for seconds in times) for times in cell.evaluate("naive")] == [6, 6]
    assert [line.partition(",")[0] for line in cell.lines] == ["rank 0", "rank 1"]


def test_only_weak_scaling_grows_the_global_batch(cell):
    batches = {
        kind: [int(ranks) * batch for ranks, (batch, _) in runs.items()]
        for kind, runs in cell.evaluate("scaling").items()
    }
    assert batches == {"weak": [32, 64, 128, 256], "strong": [32] * 4}
    assert [line.split()[0] for line in cell.lines] == ["weak", *"1248", "strong", *"1248"]
    assert cell.pictures == 1


def test_no_all_reduce_beats_the_links_formula(cell):
    sizes, times = cell.evaluate("[sizes, link_times]")
    assert list(times) == ["4", "8"]
    for ranks, own in times.items():
        least = answers.transfers(sizes, int(ranks), 1e-3, 2e7)
        assert all(taken >= model for taken, model in zip(own, least, strict=True))
    assert cell.lines[-1] == "really: an emulated link of 1 ms and 20 MB/s"
    assert cell.pictures == 1


def test_the_true_link_predicts_what_the_text_says():
    def step(ranks, count, batch=32):
        buckets, backward = [2**19 / count] * count, 0.08 * batch / 32
        return answers.prediction_by_backlog(buckets, backward, backward / 2, ranks, 1e-3, 2e7)

    assert sorted((1, 2, 4, 8), key=lambda count: step(8, count)) == [2, 4, 1, 8]
    assert round(8 * step(1, 2) / step(8, 2)) == 6
    assert step(8, 2, batch=4) > step(4, 2, batch=8)


def test_the_profile_counts_twelve_all_reduces(cell):
    assert [rows["c10d::allreduce_"][0] for rows in cell.evaluate("profiled")] == [12, 12]
    (row,) = (line for line in cell.lines if line.startswith("c10d::allreduce_"))
    assert " 12 calls" in row


def test_no_step_is_predicted_to_beat_its_computation(cell):
    predicted, measured, alone = cell.evaluate("[predicted, measured, backward + rest]")
    assert list(predicted) == list(measured) == ["1", "2", "4", "8"]
    assert min(predicted.values()) >= 0.999 * alone
    assert min(measured.values()) > 0.15
    assert cell.pictures == 1


def test_the_stragglers_delays_add_up(cell):
    assert cell.evaluate("[calls[-1].synced_steps for calls in straggling.trace]") == [5, 5, 5]
    # Each sleep begins only after the one before has ended, so this holds at any speed.
    lasted = cell.evaluate("[calls[-1].end - calls[0].start for calls in straggling.trace]")
    assert min(lasted) >= 0.45
    assert cell.pictures == 1


def test_a_faster_link_is_never_forecast_to_be_slower(cell):
    forecast = cell.evaluate("forecast")
    assert list(forecast) == ["one bucket", "4 buckets", "4 buckets, 16 bits"]
    for seconds in forecast.values():
        assert all(faster <= slower + 1e-9 for slower, faster in pairwise(seconds))
    tested = cell.evaluate("[list(times.values()) for times in tested.values()]")
    assert [sum(seconds > 0.12 for seconds in times) for times in tested] == [3, 3, 3]
    assert cell.pictures == 1


def two_layers(**options):
    return DDP(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), **options)


def step(model):
    model(torch.randn(2, 4)).sum().backward()


def test_ddp_rebuilds_its_buckets_in_the_second_step():
    def train():
        model = two_layers()
        for _ in range(4):
            step(model)

    for calls in launch(train).trace:
        assert {call.synced_steps for call in calls if call.origin == DDP_BUCKET_REBUILD} == {1}


@pytest.mark.parametrize("as_view", [False, True])
def test_gradient_as_bucket_view_makes_gradients_share_one_buffer(as_view):
    def buffers():
        model = two_layers(gradient_as_bucket_view=as_view)
        step(model)
        return len({p.grad.untyped_storage().data_ptr() for p in model.parameters()})

    assert launch(buffers).results == [1 if as_view else 4] * 2


def test_the_profiler_is_silent_and_puts_gloo_on_threads_of_its_own(tmp_path):
    def threads():
        os.environ["KINETO_LOG_LEVEL"] = "6"
        model = two_layers()
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            step(model)
        file = tmp_path / f"rank{dist.get_rank()}.json"
        profiler.export_chrome_trace(str(file))
        events = json.loads(file.read_text())["traceEvents"]
        return {
            event["name"]: event.get("tid") for event in events
        }, profiler.key_averages().table()

    run = launch(threads)
    assert run.output == ["", ""] or torch.__version__ < "2.13"  # older ones may warn of cycles
    for thread, table in run.results:
        assert thread["gloo:all_reduce"] != thread["c10d::allreduce_"]
        assert "gloo:all_reduce" in table


@pytest.mark.skipif(dist.is_nccl_available(), reason="this build has GPU support")
def test_ddp_refuses_pytorchs_bfloat16_hook_in_a_cpu_build():
    with pytest.raises(LaunchError, match="BF16 all reduce communication hook required CUDA"):
        launch(lambda: two_layers().register_comm_hook(None, default_hooks.bf16_compress_hook))


class InProcess(Trial):
    """For exercises that need no ranks, so that many seeds cost little."""

    def call_each(self, cases, **options):
        return [[self.answer(*copy.deepcopy(args))] for args in cases]


def judge(exercise, answer, seed, world_size):
    try:
        find(exercise).judge(InProcess(answer, world_size, seed, 15, time.monotonic()))
    except Wrong as wrong:
        return wrong.mistake
    return "passed"


@pytest.mark.parametrize(
    ("exercise", "answer", "verdict"),
    [
        ("scaling_efficiency", answers.efficiency_by_speedup, "passed"),
        ("fit_link", answers.fit_through_both_ends, "passed"),
        ("fit_link", answers.fit_with_torch, "passed"),
        ("fit_link", answers.fit_without_weights, "a little noise ruins the latency."),
        ("predict_step", answers.prediction_by_backlog, "passed"),
    ],
)
@settings(deadline=None)
@given(seed=st.integers(0, 10_000), world_size=st.integers(1, 16))
def test_the_made_up_cases_are_sound_for_any_seed(exercise, answer, verdict, seed, world_size):
    assert judge(exercise, answer, seed, world_size) == verdict


@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        ("time_step", answers.timing_that_drops_the_first_times),
        ("bf16_hook", answers.hook_with_a_future_of_its_own),
        ("balanced_batches", answers.batches_dearest_first),
    ],
)
def test_the_checks_take_a_single_rank(exercise, answer, capsys):
    check(exercise, answer, world_sizes=(1,))
    assert "passed on 1 rank." in capsys.readouterr().out


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("latency", "bandwidth"), [(1e-4, 1e9), (0, 1e9), (1e-2, math.inf)])
def test_the_pictures_take_a_fit_that_has_lost_a_term(latency, bandwidth, monkeypatch):
    figures = []
    monkeypatch.setattr(plt, "show", lambda: figures.append(plt.gcf()))

    def model(size, ranks):
        return answers.transfers([size], ranks, latency, bandwidth)[0]

    draw_link([64, 2**24], {2: [0.02, 0.01], 3: [0.01, 0.5]}, model, fitted_on=2)
    draw_steps({1: 0.02, 2: 0.9}, {1: 0.03, 2: 0.03}, alone=0.03)
    draw_forecast([1e6, 1e11], {"one": [8, 0.1], "two": [4, 0.1]}, own=bandwidth)
    for figure in figures:
        figure.canvas.draw()
        plt.close(figure)

    link, steps, forecast = ([t.get_text() for t in f.axes[0].get_legend().texts] for f in figures)
    assert link == [
        "2 ranks, measured",
        "2 ranks, fitted",
        "3 ranks, measured",
        "3 ranks, predicted",
    ]
    assert steps == ["measured", "predicted", "computation alone"]
    assert ("your link" in forecast) == math.isfinite(bandwidth)
