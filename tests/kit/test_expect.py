"""The kit's comparisons and its training in one process."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ddpgrade.kit import PerRank, Wrong
from ddpgrade.kit.expect import NearMiss, expect_all, expect_type
from ddpgrade.kit.training import gradient_of, trained, updates, weights_of

MISSES = [NearMiss(PerRank([1.0, 5.0]), "local."), NearMiss(6.0, "summed.", "Divide.")]


@pytest.mark.parametrize(
    ("results", "mistake"),
    [
        ([1.0, 5.0], "local."),
        ([6.0, 6.0], "summed."),
        ([4.0, 4.0], "the ranks agree, but on the wrong mean."),
        ([3.0, 5.0], "only some ranks get the mean."),
        ([2.0, 6.0], "the ranks disagree about the mean."),
        ([math.nan, math.nan], "the mean is NaN."),
        ([torch.tensor([3.0, 3.0])] * 2, "the ranks agree, but on the wrong mean."),
    ],
)
def test_a_wrong_result_gets_the_verdict_that_fits(results, mistake):
    with pytest.raises(Wrong) as verdict:
        expect_all(results, torch.tensor(3.0), "mean", near_misses=MISSES)
    assert verdict.value.mistake == mistake
    assert verdict.value.evidence[0].endswith("the mean should be 3.000.")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.floats(-1e6, 1e6), st.integers(1, 6), st.data())
def test_rounding_passes_and_one_rank_that_is_off_does_not(value, world_size, data):
    results = [torch.tensor(value, dtype=torch.float32).item()] * world_size
    expect_all(results, value)
    results[data.draw(st.integers(0, world_size - 1))] += 0.01 * (1 + abs(value))
    with pytest.raises(Wrong):
        expect_all(results, value)


@pytest.mark.parametrize(
    ("results", "words"),
    [
        ([None, None], "it returns nothing"),
        ([1, None], "only some ranks return a result"),
        ([1, True], "it must return an int"),
        ([torch.tensor(1)], r"\.item\(\)"),
    ],
)
def test_a_result_of_another_type_is_named(results, words):
    with pytest.raises(Wrong, match=words):
        expect_type(results, int)


def test_an_amended_verdict_keeps_its_fields():
    verdict = Wrong("it fails.", "", "b", kind="timeout", cluster="3 ranks")
    verdict = verdict.amended(prefix="later, ", before=["a"], after=["c"])
    assert (verdict.mistake, verdict.evidence) == ("later, it fails.", ("a", "b", "c"))
    assert (verdict.kind, verdict.cluster) == ("timeout", "3 ranks")


@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_the_reference_loop_equals_a_plain_one(max_norm, momentum):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 2))
    batches = [(torch.randn(5, 3), torch.randn(5, 2)) for _ in range(3)]
    start, plain, ours = weights_of(model), copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=momentum)
    steps = updates(ours, batches, nn.MSELoss(), 0.1, max_norm=max_norm, momentum=momentum)
    for (inputs, targets), update in zip(batches, steps, strict=True):
        optimizer.zero_grad()
        (loss := nn.MSELoss()(plain(inputs), targets)).backward()
        if max_norm:
            assert update.norm == nn.utils.clip_grad_norm_(plain.parameters(), max_norm).item()
        optimizer.step()
        assert update.loss == loss.item()
        assert torch.equal(gradient_of(ours), gradient_of(plain))
        assert torch.equal(weights_of(ours), weights_of(plain))
    unclipped = weights_of(trained(model, batches, nn.MSELoss(), 0.1))
    assert torch.equal(unclipped, weights_of(plain)) == (max_norm is None and not momentum)
    assert torch.equal(weights_of(model), start)
