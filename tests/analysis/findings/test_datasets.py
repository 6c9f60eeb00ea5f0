"""One index that means different samples on different ranks, and samplers that aren't torch's."""

import random
from array import array

import numpy
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset, random_split

from ddplab import launch
from ddplab.analysis.findings.datasets import find_moved
from ddplab.instrument.data_loops import is_watched
from ddplab.instrument.dataset_contents import stored
from tests.analysis.findings.training import dataset, findings_of, only_finding, train, wrapped
from tests.programs import run_case


def test_a_split_that_is_drawn_on_each_rank():
    (finding,) = findings_of(run_case("split_per_rank"))
    assert (finding.kind, finding.level) == ("datasets-differ", "bug")
    assert "split_per_rank.py:20" in str(finding)


@pytest.mark.parametrize("name", ["ok_node_local_shards", "ok_bucket_batch_sampler"])
def test_a_right_case_is_watched_and_gets_no_finding(name):
    run = run_case(name)
    assert findings_of(run) == []
    assert "that the ranks train on different samples, in 1 epoch" in run.checked


def test_repeated_augmentation_is_only_a_caution():
    (finding,) = findings_of(run_case("ok_repeated_batch_augment"))
    assert finding.level == "caution"
    assert "64 reads in one epoch covered 32 different samples" in finding.cause


class Files(Dataset):
    """Augments at random, so that no sample is ever delivered twice."""

    def __init__(self, names):
        self.names = list(names)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return torch.randn(3), 0


def shuffled(items):
    return random.Random(dist.get_rank()).sample(list(items), len(items))


def behind_a_closure():
    order, rows = shuffled(range(60)), dataset(60)

    class Opaque(Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return rows[order[index]]

    return Opaque()


def split_of(data):
    return random_split(data, [0.8, 0.2], torch.Generator().manual_seed(dist.get_rank()))[0]


def one_epoch(data, **options):
    train(DataLoader(data, 10, sampler=DistributedSampler(data, **options)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Files(shuffled([f"{n}.png" for n in range(40)])),
        behind_a_closure,
        pytest.param(lambda: split_of(Files(range(50))), marks=pytest.mark.slow),
        pytest.param(lambda: split_of(split_of(dataset(70))), marks=pytest.mark.slow),
    ],
)
def test_the_same_samples_in_another_order(make):
    text = only_finding(lambda: one_epoch(make()), "datasets-differ")
    assert "One index means different samples" in text


@pytest.mark.slow
def test_shards_that_are_cut_from_different_shuffles_are_a_caution():
    def main():
        names = shuffled([f"{n}.png" for n in range(120)])[dist.get_rank() :: 2]
        train(DataLoader(Files(names), 20))

    assert "overlap" in only_finding(main, "datasets-differ", level="caution")


def test_datasets_that_may_differ():
    def main():
        rank = dist.get_rank()
        one_epoch(dataset(40, seed=rank))
        one_epoch(split_of(dataset(60, seed=rank)))
        one_epoch(Files(range(44)))
        one_epoch(
            TensorDataset(*(part.repeat_interleave(2, 0)[1:-1] for part in dataset(30).tensors)),
            shuffle=False,
        )
        few = torch.randint(4, (80, 3), generator=torch.Generator().manual_seed(rank))
        one_epoch(TensorDataset(few.float(), torch.zeros(80)))

    run = launch(main)
    assert findings_of(run) == []
    assert "that an index means one sample on every rank, in 5 datasets" in run.checked


@pytest.mark.slow
@pytest.mark.parametrize("data_of_its_own", [True, False])
def test_a_sampler_for_each_node(data_of_its_own):
    def main():
        node, local_rank = divmod(dist.get_rank(), 2)
        one_epoch(dataset(40, seed=node * data_of_its_own), num_replicas=2, rank=local_rank)

    found = findings_of(launch(main, world_size=4, nodes=2))
    expected = [] if data_of_its_own else [("duplicate-data", "bug")]
    assert [(finding.kind, finding.level) for finding in found] == expected


def test_late_epochs_are_watched_in_pairs():
    def main():
        data, trainer = dataset(16), wrapped()
        loader = DataLoader(data, 8, sampler=DistributedSampler(data))
        for epoch in range(20):
            loader.sampler.set_epoch(min(epoch, 8))
            train(loader, 1, False, trainer)

    run = launch(main)
    assert [finding.kind for finding in findings_of(run)] == ["epoch-repeats"]
    assert "that the ranks train on different samples, in 5 epochs" in run.checked
    assert list(filter(is_watched, range(1, 100))) == [1, 2, 3, 15, 16, 31, 32, 63, 64]


@pytest.mark.slow
def test_a_large_dataset_is_judged_by_its_beginning():
    class Large(Dataset):
        def __len__(self):
            return 300_000

        def __getitems__(self, indices):
            return torch.tensor(indices).float()[:, None].expand(-1, 3) / 1e6, torch.tensor(indices)

    def main():
        train(DataLoader(Large(), 50_000, collate_fn=tuple))

    assert "among the first 262144" in only_finding(main, "duplicate-data")


def test_looking_into_a_dataset_runs_none_of_its_code():
    class Touchy(Dataset):
        def __init__(self):
            self.rows = [{"path": f"{n}.png", "image": object()} for n in range(5)]
            self.images = numpy.zeros((5, 3, 64, 64))
            self.odd = torch.zeros(5, 0), torch.ones(5, dtype=torch.bfloat16), [object()] * 5

        def __getattribute__(self, name):
            return Touchy if name == "__class__" else pytest.fail(name)

    assert len(set(array("I", stored(Touchy(), 5)[0]))) == 5


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 10**6), st.integers(24, 256), st.integers(2, 6))
def test_a_shuffle_is_proof_and_draws_from_a_pool_are_not(seed, size, world_size):
    rng = random.Random(seed)
    orders = {rank: enumerate(rng.sample(range(size), size)) for rank in range(world_size)}
    assert find_moved(orders).ranks == (0, 1)
    pool = range(rng.choice([size // 4, size, 10 * size, 10**9]))
    draws = {rank: enumerate(rng.choices(pool, k=size)) for rank in range(world_size)}
    assert find_moved(draws) is None


def test_an_error_of_ours_stops_only_the_watching():
    def main():
        from ddplab.instrument.tallies import IndexTally

        IndexTally.deliver = None
        return [len(inputs) for inputs, _ in DataLoader(dataset(), 12)]

    run = launch(main, world_size=1)
    assert run.results == [[12, 12]]
    assert "stopped watching data loaders" in run.unwatched[0]
