"""What lesson 15 says without showing it, and what must hold for any timings."""

import pytest
import torch

from ddplab import launch
from ddplab.gpt import GPT, next_token_loss
from tests.lessons.timing_cells import fixtures_for
from tests.masters.lessons import answers_module

pytestmark = pytest.mark.lessons

answers = answers_module("15_tensor_parallel")
timing_cells, cell = fixtures_for("15_tensor_parallel")


def test_crossing_nodes_costs_what_the_link_says(cell):
    # Nine all-reduces of 64 KiB, each in six rounds, can't be quicker than this.
    least = 9 * 6 * (2e-3 + 2**16 / 4 / 5e6)
    waits = cell.evaluate("waits")
    assert waits["2"] > 0.9 * least and waits["1"] > 0.9 * least / 20


@pytest.mark.parametrize(("split", "drifts"), [("Split", False), ("WithoutAWayIn", True)])
def test_without_the_way_in_the_first_loss_is_right_and_the_replicas_drift(split, drifts):
    def step(wrap):
        torch.manual_seed(0)
        model, tokens = GPT(10), torch.randint(10, (2, 9))
        for block in model.blocks:
            block.attention, block.mlp = wrap(block.attention), wrap(block.mlp)
        (loss := next_token_loss(model(tokens[:, :-1]), tokens[:, 1:])).backward()
        return loss.item(), model.embed.token.weight.grad

    ((alone, wanted),) = launch(step, lambda layer: layer, world_size=1).results
    (loss, first), (_, second) = launch(step, getattr(answers, split)).results
    assert loss == pytest.approx(alone, rel=1e-5)
    assert torch.equal(first, second) != drifts
    assert torch.allclose(first, wanted, atol=1e-6) != drifts


def test_exp_overflows_above_88():
    assert torch.tensor([88.0, 89.0]).exp().isfinite().tolist() == [True, False]
