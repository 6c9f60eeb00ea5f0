"""What lesson 03 says about PyTorch, where no cell shows it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ddplab import LaunchError, launch

pytestmark = pytest.mark.lessons


def shard(size=40, ranks=2, rank=0, epoch=0, **options):
    sampler = DistributedSampler(range(size), ranks, rank, **options)
    sampler.set_epoch(epoch)
    return list(sampler)


def test_a_barrier_does_not_cure_unequal_steps():
    def train():
        model = DDP(nn.Linear(1, 1))
        for _ in range(3 - dist.get_rank()):
            model(torch.ones(1)).backward()
        dist.barrier()

    with pytest.raises(LaunchError) as failure:
        launch(train)
    assert failure.value.kind in ("deadlock", "mismatch")


def test_the_sampler_makes_no_collective_and_accepts_datasets_that_differ():
    run = launch(lambda: len(list(DistributedSampler(range(10 + 4 * dist.get_rank())))))
    assert run.results == [5, 7]
    assert run.trace == [[], []]


@pytest.mark.parametrize("drop_last", [False, True])
def test_shards_are_equal_and_differ_from_the_dataset_by_less_than_a_round(drop_last):
    for size in range(1, 20):
        for ranks in range(1, 7):
            (length,) = {len(shard(size, ranks, r, drop_last=drop_last)) for r in range(ranks)}
            assert abs(length * ranks - size) < ranks


def test_only_the_sum_of_seed_and_epoch_matters():
    assert shard(seed=7, epoch=2) == shard(seed=4, epoch=5) != shard(seed=7)
    assert shard() == shard(seed=0)


def test_a_seed_for_each_rank_makes_shards_overlap():
    assert set(shard(rank=0, seed=0)) & set(shard(rank=1, seed=1))


def test_set_epoch_leaves_a_pass_that_has_begun_alone():
    sampler = DistributedSampler(range(40), 2, 0)
    read = []
    for batch in DataLoader(range(40), 4, sampler=sampler):
        sampler.set_epoch(1)
        read += batch.tolist()
    assert read == shard()


def test_a_loaders_own_shuffle_follows_the_global_seed():
    def order(seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return next(iter(DataLoader(range(40), 40, shuffle=True))).tolist()

    assert order(1) == order(1) != order(2)


def test_the_global_generator_can_shuffle_alike_but_then_the_dropout_masks_are_alike() -> None:
    def shuffle_then_drop() -> tuple[list[int], list[float]]:
        torch.manual_seed(7 + 2)
        return torch.randperm(40).tolist(), nn.Dropout()(torch.ones(40)).tolist()

    first, second = launch(shuffle_then_drop).results
    assert first == second
    assert first[0] == shard(ranks=1, seed=7, epoch=2)


def test_the_padding_completes_a_batch_that_the_loader_would_drop():
    sampler = DistributedSampler(range(1195), 6, 0)
    assert len(list(DataLoader(range(1195), 25, sampler=sampler, drop_last=True))) == 8


def test_a_stream_takes_no_sampler():
    class Stream(IterableDataset):
        def __iter__(self):
            yield 0

    with pytest.raises(ValueError, match="expected unspecified sampler"):
        DataLoader(Stream(), sampler=[0])


def test_a_forked_worker_happens_to_know_the_rank():
    def ask():
        loader = DataLoader(
            [0], num_workers=1, collate_fn=lambda _: dist.get_rank(), multiprocessing_context="fork"
        )
        return list(loader)

    assert launch(ask, quiet=True).results == [[0], [1]]


@pytest.mark.slow
def test_a_spawned_worker_has_no_process_group():
    def ask():
        # Each batch is the dataset's None, so the worker calls dist.get_rank(group=None).
        loader = DataLoader(
            [None], None, num_workers=1, collate_fn=dist.get_rank, multiprocessing_context="spawn"
        )
        with pytest.raises(ValueError, match="has not been initialized"):
            list(loader)
        return dist.get_rank()

    assert launch(ask, world_size=1, quiet=True).results == [0]
