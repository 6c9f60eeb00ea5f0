"""What must hold in lesson 13 for any timings and any Python's help text, and its GPT."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from ddplab import LaunchError, launch
from ddplab.gpt import GPT
from tests.lessons.timing_cells import fixtures_for

pytestmark = pytest.mark.lessons
trains = pytest.mark.slow  # as long as the whole master, which nbval has run already
timing_cells, cell = fixtures_for("13_language_model")


@trains
def test_the_tokens_spell_the_text(cell):
    assert cell.evaluate("spell(tokens) == text")
    assert [line.split()[0] for line in cell.lines[1:]] == ["it", "untrained:"]


@trains
def test_two_ranks_end_with_the_loss_of_one(cell):
    alone, together = cell.evaluate("[losses.tolist() for losses, _ in race.values()]")
    assert together == pytest.approx(alone, abs=1e-3)
    assert alone[-1] < alone[0] - 1


@trains
def test_scaling_the_peak_wins_back_a_part_of_the_loss(cell):
    final = cell.evaluate("final")
    assert final["batch 16"] < final["batch 64, scaled peak"] < final["batch 64, old peak"]
    assert final["batch 64, scaled peak"] < final["batch 64, no warm-up"]
    assert cell.pictures == 1


@trains
def test_the_noise_scale_rises(cell):
    scales = cell.evaluate("noise_scales")
    assert scales == sorted(scales) and 0 < scales[0] < 16


@trains
def test_the_mfu_is_that_of_the_race(cell):
    assert [line.partition(":")[0][-1] for line in cell.lines[1:]] == ["1", "2"]
    assert cell.evaluate("flops // (6 * 40 * 64 * 32) - 64 * len(alphabet)") == 2 * 12 * 64**2


@trains
def test_the_model_learns_to_write_words(cell):
    # One short sample varies too much to judge by.
    words = "spell(gpt.generate(tokens[:10], 1500)).split()"
    real = cell.evaluate(f"[word in known for word in {words} if len(word) > 2]")
    assert sum(real) > 0.6 * len(real)
    assert len(cell.evaluate("samples")) == 4


def test_a_position_sees_no_later_token():
    torch.manual_seed(0)
    model, tokens = GPT(10), torch.randint(9, (2, 12))
    changed = tokens.index_fill(1, torch.tensor(7), 9)
    same = torch.isclose(model(tokens), model(changed), atol=1e-6).all(2)
    assert same.tolist() == [[True] * 7 + [False] * 5] * 2


def test_the_reentrant_checkpoint_fails_with_one_of_ddps_options():
    class Lean(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=self.reentrant)

    def step(reentrant):
        net = Lean(nn.Linear(2, 2), nn.Linear(2, 2))
        net.reentrant = reentrant
        model = DDP(net, find_unused_parameters=True)
        model(torch.ones(2)).sum().backward()

    launch(step, False)
    with pytest.raises(LaunchError, match="mark a variable ready only once"):
        launch(step, True)
