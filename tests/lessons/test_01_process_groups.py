"""What lesson 01 says about PyTorch, where no cell shows it."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ddplab import LaunchError, launch
from tests.lessons.timing_cells import fixtures_for

pytestmark = pytest.mark.lessons
timing_cells, cell = fixtures_for("01_process_groups")


def test_the_race_ends_with_equal_losses(cell):
    alone, together = cell.evaluate("[loss_alone, loss_together]")
    assert together == pytest.approx(alone, rel=1e-3) and alone < 1.5
    assert cell.lines[-1].endswith("times as fast as one.")


def test_the_default_timeout_is_30_minutes() -> None:
    assert dist.default_pg_timeout == timedelta(minutes=30)


def test_collectives_are_matched_by_their_order_alone() -> None:
    def swap() -> tuple[float, float]:
        rank = dist.get_rank()
        loss, accuracy = torch.tensor(1.0 + rank), torch.tensor(10.0 + 10 * rank)
        for tensor in [(loss, accuracy), (accuracy, loss)][rank]:
            dist.all_reduce(tensor)
        return loss.item(), accuracy.item()

    assert launch(swap).results == [(1 + 20, 10 + 2), (2 + 10, 20 + 1)]


def test_a_rank_that_receives_nothing_must_still_call_gather() -> None:
    def gather_alone() -> None:
        if dist.get_rank() == 0:
            dist.gather(torch.ones(1), [torch.empty(1), torch.empty(1)], dst=0)

    with pytest.raises(LaunchError) as failure:
        launch(gather_alone)
    assert failure.value.kind == "deadlock"


def test_an_object_call_is_two_collectives() -> None:
    def send_objects() -> None:
        dist.all_gather_object([None, None], "text")
        dist.broadcast_object_list(["text"], src=0)

    calls = [call.op for call in launch(send_objects).trace[0]]
    assert calls == ["all_gather", "all_gather", "broadcast", "broadcast"]


def test_gathering_into_one_repeated_tensor_loses_values() -> None:
    def gather() -> int:
        scores = [torch.empty(1)] * 2
        dist.all_gather(scores, torch.tensor([float(dist.get_rank())]))
        return len(torch.cat(scores).unique())

    assert launch(gather).results == [1, 1]
