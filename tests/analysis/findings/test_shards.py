import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)

from tests.analysis.findings.training import (
    dataset,
    findings_of,
    only_finding,
    step,
    train,
    wrapped,
)
from tests.programs import run_case


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("missing_set_epoch", "epoch-repeats", "set_epoch"),
        ("iterable_duplicates", "duplicate-data", "ranks 0 and 1 read the same stream"),
        ("eval_padding", "padded-samples", "read 6 samples from a dataset of 5"),
    ],
)
def test_case(name, kind, words):
    (finding,) = findings_of(run_case(name))
    assert finding.kind == kind
    assert words in str(finding)
    assert f"{name}.py:" in str(finding)


class Augmented(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.randn(3), index % 5


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(dataset(), 4),
        lambda: DataLoader(dataset(), 4, shuffle=True),
        lambda: DataLoader(dataset(), 4, shuffle=True, num_workers=1),
        lambda: DataLoader(Augmented(), 8, shuffle=True),
        lambda: DataLoader(data := dataset(), 4, sampler=DistributedSampler(data, 2, rank=0)),
    ],
)
def test_ranks_that_read_the_same_indices(loader):
    assert "reads in one epoch covered" in only_finding(lambda: train(loader()), "duplicate-data")


def test_a_sampler_seeded_by_rank_repeats_some_and_misses_some():
    def main():
        data = dataset(60)
        train(DataLoader(data, 5, sampler=DistributedSampler(data, seed=dist.get_rank())))

    text = only_finding(main, "duplicate-data")
    assert "of the 60 were never read" in text
    assert "same seed" in text


def test_a_sampler_made_for_more_ranks_misses_data():
    def main():
        data = dataset()
        train(DataLoader(data, 3, sampler=DistributedSampler(data, 4, dist.get_rank())))

    assert "12 of 24 samples were never read" in only_finding(main, "duplicate-data")


def test_the_same_seed_with_no_loader():
    def main():
        torch.manual_seed(0)
        model, optimizer = wrapped()
        for _ in range(3):
            step(model, optimizer)

    assert "first 3 inputs were identical" in only_finding(main, "duplicate-data")


class Stream(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        data = dataset(64)
        return (data[index] for index in self.order())


def test_a_stream_that_each_rank_shuffles_whole():
    def main():
        train(DataLoader(Stream(lambda: torch.randperm(64)), 8))

    assert "same stream" in only_finding(main, "duplicate-data")


def test_a_stream_that_ignores_its_workers():
    def main():
        rank = dist.get_rank()
        train(
            DataLoader(Stream(lambda: get_worker_info() and range(rank, 24, 2)), 4, num_workers=2)
        )

    assert "workers all read the same stream" in only_finding(main, "duplicate-data")


def test_an_endless_stream_is_judged_by_its_beginning():
    def main():
        model, optimizer = wrapped()
        batches = iter(DataLoader(Stream(lambda: (n % 64 for n in range(10**9))), 2))
        for _ in range(20):
            step(model, optimizer, next(batches)[0])

    assert "same stream" in only_finding(main, "duplicate-data")


def persistent_workers():
    data = dataset()
    sampler = DistributedSampler(data)
    train(DataLoader(data, 4, sampler=sampler, num_workers=1, persistent_workers=True), 2, False)


def inside_a_batch_sampler():
    data = dataset()
    train(DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data), 4, False)), 2)


def a_new_sampler_each_epoch():
    data, trainer = dataset(), wrapped()
    for _ in range(2):
        train(DataLoader(data, 4, sampler=DistributedSampler(data)), trainer=trainer)


def no_loader_at_all():
    data, (model, optimizer) = dataset(), wrapped()
    sampler = DistributedSampler(data)
    for _ in range(2):
        for index in sampler:
            step(model, optimizer, data[index][0])


def reseeded_each_epoch():
    loader, trainer = DataLoader(dataset(seed=dist.get_rank()), 4, shuffle=True), wrapped()
    for _ in range(2):
        torch.manual_seed(0)
        train(loader, trainer=trainer)


@pytest.mark.parametrize(
    "main",
    [
        persistent_workers,
        inside_a_batch_sampler,
        a_new_sampler_each_epoch,
        no_loader_at_all,
        reseeded_each_epoch,
    ],
)
def test_a_shuffle_that_repeats(main):
    assert "ranks 0 and 1" in only_finding(main, "epoch-repeats")


@pytest.mark.parametrize("each_batch", [False, True])
def test_padding_in_an_evaluation_between_epochs(each_batch):
    def main():
        data, held_out, trainer = dataset(), dataset(10, seed=1), wrapped()
        sampler = DistributedSampler(data)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            train(DataLoader(data, 4, sampler=sampler), 1, False, trainer)
            for _, labels in DataLoader(held_out, 2, sampler=DistributedSampler(held_out)):
                if each_batch:
                    dist.all_reduce(labels.sum())
            dist.all_reduce(torch.ones(1))

    assert "12 samples from a dataset of 10, with 2 repeats" in only_finding(
        main, "padded-samples", world_size=3, level="caution"
    )


def test_an_epoch_with_evaluations_inside_it_is_still_judged():
    def main():
        model, optimizer = wrapped()
        for inputs, _ in DataLoader(dataset(), 4):
            list(DataLoader(dataset(4, seed=1), 2))
            step(model, optimizer, inputs + torch.randn(3))

    assert "48 reads in one epoch" in only_finding(main, "duplicate-data")
