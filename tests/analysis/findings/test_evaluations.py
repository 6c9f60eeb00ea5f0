"""A sharded evaluation whose scores are never combined."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from ddplab import launch
from tests.analysis.findings.training import dataset, findings_of, only_finding, step, wrapped


def evaluate(model, size=12):
    data, total = dataset(size), torch.zeros(())
    for inputs, _ in DataLoader(data, 3, sampler=DistributedSampler(data, shuffle=False)):
        with torch.no_grad():
            total += model(inputs).sum()
    return total


def train_and(after_epoch, at_end=lambda scores: None):
    torch.manual_seed(dist.get_rank())
    (model, optimizer), scores = wrapped(), []
    for _ in range(2):
        step(model, optimizer)
        dist.all_reduce(torch.ones(1))  # the training loss
        scores.append(after_epoch(model))
    at_end(scores)


def test_each_rank_keeps_its_own_score():
    def main():
        train_and(lambda model: (dist.broadcast(evaluate(model), 0), dist.barrier()))

    text = only_finding(main, "uncombined-evaluation", level="caution")
    assert "rank 0 read 6 of the 12 samples" in text


def one_sum_for_two_loaders(folder):
    train_and(lambda model: dist.all_reduce(torch.stack([evaluate(model), evaluate(model, 18)])))


def one_gather_at_the_end(folder):
    train_and(evaluate, lambda scores: dist.all_gather_object([None, None], scores))


def a_file_for_each_rank(folder):
    train_and(lambda model: torch.save(evaluate(model), folder / f"{dist.get_rank()}.pt"))


@pytest.mark.parametrize(
    "main",
    [
        one_sum_for_two_loaders,
        pytest.param(one_gather_at_the_end, marks=pytest.mark.slow),
        pytest.param(a_file_for_each_rank, marks=pytest.mark.slow),
    ],
)
def test_scores_that_are_combined(main, tmp_path):
    run = launch(main, tmp_path)
    assert findings_of(run) == []
    assert any("sharded evaluation" in text for text in run.checked)
