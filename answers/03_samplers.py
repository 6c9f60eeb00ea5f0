import math
import os
import random
from itertools import cycle, islice

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from ddpgrade.kit.answers import right, wrong


@right("deal_indices")
def deal_by_position(indices, rank, world_size):
    return [index for position, index in enumerate(indices) if position % world_size == rank]


@right("deal_indices")
def deal_by_range(indices, rank, world_size):
    return [indices[position] for position in range(rank, len(indices), world_size)]


@wrong("deal_indices", "into blocks")
def deal_blocks(indices, rank, world_size):
    each = math.ceil(len(indices) / world_size)
    return indices[rank * each : (rank + 1) * each]


@wrong("deal_indices", "returns positions")
def deal_positions(indices, rank, world_size):
    return list(range(rank, len(indices), world_size))


@wrong("deal_indices", "by value")
def deal_by_value(indices, rank, world_size):
    return [index for index in indices if index % world_size == rank]


@wrong("deal_indices", "every rank gets the same")
def deal_from_the_top(indices, rank, world_size):
    return indices[::world_size]


@wrong("deal_indices", "last round isn't dealt")
def deal_to_minus_one(indices, rank, world_size):
    return indices[rank:-1:world_size]


@wrong("deal_indices", "depends on the process")
def deal_to_the_caller(indices, rank, world_size):
    return indices[dist.get_rank() :: world_size]


@wrong("deal_indices", "wrong items")
def deal_over_the_group(indices, rank, world_size):
    return indices[rank :: dist.get_world_size()]


@wrong("deal_indices", "wrong items")
def deal_by_first_position(indices, rank, world_size):
    return [index for index in indices if indices.index(index) % world_size == rank]


@wrong("deal_indices", "an iterator")
def deal_lazily(indices, rank, world_size):
    yield from indices[rank::world_size]


@right("even_out")
def even_by_cycling(indices, world_size, drop_last):
    change = -(len(indices) % world_size) if drop_last else -len(indices) % world_size
    return list(islice(cycle(indices), len(indices) + change))


@right("even_out")
def even_one_at_a_time(indices, world_size, drop_last):
    result = list(indices)
    while len(result) % world_size:
        if drop_last:
            result.pop()
        else:
            result.append(result[len(result) - len(indices)])
    return result


def cut(indices, world_size):
    return indices[: len(indices) // world_size * world_size]


@wrong("even_out", "even already")
def even_always_padded(indices, world_size, drop_last):
    extra = world_size - len(indices) % world_size
    return cut(indices, world_size) if drop_last else indices + indices[:extra]


@wrong("even_out", "padding runs out")
def even_once_round(indices, world_size, drop_last):
    extra = -len(indices) % world_size
    return cut(indices, world_size) if drop_last else indices + indices[:extra]


@wrong("even_out", "pads with the wrong items")
def even_with_the_last(indices, world_size, drop_last):
    extra = -len(indices) % world_size
    return cut(indices, world_size) if drop_last else indices + indices[-1:] * extra


@wrong("even_out", "5, drop_last=False")
def even_for_the_group(indices, world_size, drop_last):
    return even_by_cycling(indices, dist.get_world_size(), drop_last)


@wrong("even_out", "the length is wrong")
def even_without_repeats(indices, world_size, drop_last):
    return even_by_cycling(list(dict.fromkeys(indices)), world_size, drop_last)


@wrong("even_out", "drops nothing")
def even_never_dropping(indices, world_size, drop_last):
    return even_by_cycling(indices, world_size, False)


@wrong("even_out", "changes the list that it was given")
def even_in_place(indices, world_size, drop_last):
    indices[:] = even_by_cycling(indices, world_size, drop_last)
    return indices


@wrong("even_out", "the length is wrong")
def even_by_the_remainder(indices, world_size, drop_last):
    extra = len(indices) % world_size
    return cut(indices, world_size) if drop_last else indices + indices[:extra]


def permutation(size, seed):
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))


@right("epoch_order")
def order_by_ints(size, seed, epoch):
    return [int(index) for index in permutation(size, epoch + seed)]


@right("epoch_order")
def order_by_borrowing_the_global_generator(size, seed, epoch):
    with torch.random.fork_rng():
        torch.manual_seed(seed + epoch)
        return torch.randperm(size).tolist()


@wrong("epoch_order", "disturbs torch's global generator")
def order_by_reseeding(size, seed, epoch):
    torch.manual_seed(seed + epoch)
    return torch.randperm(size).tolist()


@wrong("epoch_order", "disturbs torch's global generator")
def order_by_reseeding_twice(size, seed, epoch):
    first_seed = torch.initial_seed()
    order = order_by_reseeding(size, seed, epoch)
    torch.manual_seed(first_seed)
    return order


@wrong("epoch_order", "ranks shuffle differently")
def order_with_the_generator_unused(size, seed, epoch):
    torch.Generator().manual_seed(seed + epoch)
    return torch.randperm(size).tolist()


@wrong("epoch_order", "epoch makes no difference")
def order_without_epoch(size, seed, epoch):
    return permutation(size, seed).tolist()


@wrong("epoch_order", "seed makes no difference")
def order_without_seed(size, seed, epoch):
    return permutation(size, epoch).tolist()


@wrong("epoch_order", "not torch's")
def order_by_pythons_random(size, seed, epoch):
    return random.Random(seed + epoch).sample(range(size), size)


@wrong("epoch_order", "must be Python ints")
def order_as_tensors(size, seed, epoch):
    return list(permutation(size, seed + epoch))


@right("ShardSampler")
class SamplerFromSteps:
    def __init__(self, dataset, shuffle=True, seed=0, drop_last=False):
        self.size, self.shuffle, self.seed, self.drop_last = len(dataset), shuffle, seed, drop_last
        self.rank, self.ranks, self.epoch = dist.get_rank(), dist.get_world_size(), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        if self.shuffle:
            return order_by_ints(self.size, self.seed, self.epoch)
        return list(range(self.size))

    def hand(self):
        even = even_by_cycling(self.order(), self.ranks, self.drop_last)
        return deal_by_range(even, self.rank, self.ranks)

    def __iter__(self):
        return iter(self.hand())

    def __len__(self):
        return len(self.hand())


@right("ShardSampler")
class SamplerAsGenerator(SamplerFromSteps):
    def __len__(self):
        return (self.size + (0 if self.drop_last else self.ranks - 1)) // self.ranks

    def __iter__(self):
        order = self.order()
        for turn in range(len(self)):
            yield order[(turn * self.ranks + self.rank) % self.size]


@wrong("ShardSampler", "len() disagrees")
class SamplerWithTheDatasetsLength(SamplerFromSteps):
    def __len__(self):
        return self.size


@wrong("ShardSampler", "list(self) asks len(self)")
class SamplerThatListsItself(SamplerFromSteps):
    def __len__(self):
        return len(list(self))


@wrong("ShardSampler", "set_epoch changes nothing")
class SamplerStuckInEpochZero(SamplerFromSteps):
    def set_epoch(self, epoch):
        self.current_epoch = epoch


@wrong("ShardSampler", "after set_epoch(0)")
class SamplerThatIgnoresEpochZero(SamplerFromSteps):
    def set_epoch(self, epoch):
        self.epoch = epoch or self.epoch


@wrong("ShardSampler", "len() disagrees")
class SamplerNeverEmpty(SamplerFromSteps):
    def __len__(self):
        return max(super().__len__(), 1)


@wrong("ShardSampler", "second pass differs")
class SamplerThatCountsEpochs(SamplerFromSteps):
    def __iter__(self):
        yield from self.hand()
        self.epoch += 1


@wrong("ShardSampler", "shuffle before you deal")
class SamplerThatDealsFirst(SamplerFromSteps):
    def hand(self):
        even = even_by_cycling(list(range(self.size)), self.ranks, self.drop_last)
        hand = even[self.rank :: self.ranks]
        if self.shuffle:
            return [hand[i] for i in permutation(len(hand), self.seed + self.epoch)]
        return hand


@wrong("ShardSampler", "ignores seed")
class SamplerWithoutSeed(SamplerFromSteps):
    def order(self):
        self.seed = 0
        return super().order()


@wrong("ShardSampler", "wrong number of indices")
class SamplerWithoutPadding(SamplerFromSteps):
    def hand(self):
        return self.order()[self.rank :: self.ranks]


@wrong("ShardSampler", "must return an iterator")
class SamplerThatReturnsAList(SamplerFromSteps):
    def __iter__(self):
        return self.hand()


@wrong("ShardSampler", "uses DistributedSampler")
class SamplerBorrowed(DistributedSampler):
    pass


@right("make_loader")
def loader_spelled_out(dataset, batch_size):
    sampler = DistributedSampler(dataset, dist.get_world_size(), dist.get_rank(), seed=42)
    return DataLoader(dataset, batch_size, shuffle=False, sampler=sampler, pin_memory=True)


@right("make_loader")
def loader_with_own_sampler(dataset, batch_size):
    return DataLoader(dataset, batch_size, sampler=SamplerFromSteps(dataset))


@wrong("make_loader", "has no set_epoch")
def loader_for_one_process(dataset, batch_size):
    return DataLoader(dataset, batch_size, shuffle=True)


@wrong("make_loader", "both a sampler and shuffle=True")
def loader_shuffled_twice(dataset, batch_size):
    return DataLoader(dataset, batch_size, shuffle=True, sampler=DistributedSampler(dataset))


@wrong("make_loader", "doesn't shuffle")
def loader_in_order(dataset, batch_size):
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, shuffle=False))


@wrong("make_loader", "overlap by more than padding")
def loader_seeded_by_rank(dataset, batch_size):
    sampler = DistributedSampler(dataset, seed=dist.get_rank())
    return DataLoader(dataset, batch_size, sampler=sampler)


@wrong("make_loader", "every rank reads the same samples")
def loader_as_rank_zero(dataset, batch_size):
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, rank=0))


@wrong("make_loader", "Is something dropping them?")
def loader_that_drops(dataset, batch_size):
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset), drop_last=True)


@wrong("make_loader", "batches have the wrong size")
def loader_with_the_batch_divided(dataset, batch_size):
    each = batch_size // dist.get_world_size()
    return DataLoader(dataset, each, sampler=DistributedSampler(dataset))


@wrong("make_loader", "different numbers of batches")
def loader_without_padding(dataset, batch_size):
    return DataLoader(dataset, batch_size, sampler=SamplerWithoutPadding(dataset))


@wrong("make_loader", "don't change with set_epoch")
def loader_stuck(dataset, batch_size):
    return DataLoader(dataset, batch_size, sampler=SamplerStuckInEpochZero(dataset))


@wrong("make_loader", "a label that no item has")
def loader_of_positions(dataset, batch_size):
    return loader_spelled_out([(0, index) for index in range(len(dataset))], batch_size)


@wrong("make_loader", "must return a DataLoader")
def loader_and_sampler(dataset, batch_size):
    sampler = DistributedSampler(dataset)
    return DataLoader(dataset, batch_size, sampler=sampler), sampler


def worker():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def rounds(stream, size):
    return zip(*[iter(stream)] * size, strict=False)


@right("StreamShard")
class StreamByRounds(IterableDataset):
    def __init__(self, stream):
        self.stream, self.rank, self.ranks = stream, dist.get_rank(), dist.get_world_size()

    def reader(self):
        number, workers = worker()
        return number * self.ranks + self.rank, workers * self.ranks

    def __iter__(self):
        reader, readers = self.reader()
        return (items[reader] for items in rounds(self.stream, readers))


@right("StreamShard")
class StreamByRankThenWorker(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        number, workers = worker()
        by_rank = rounds(self.stream, int(os.environ["WORLD_SIZE"]))
        for items in islice(by_rank, number, None, workers):
            yield items[int(os.environ["RANK"])]


@wrong("StreamShard", "different ranks read the same")
class StreamByWorkerAlone(StreamByRounds):
    def reader(self):
        return worker()


@wrong("StreamShard", "a rank's workers read the same")
class StreamByRankAlone(StreamByRounds):
    def reader(self):
        return self.rank, self.ranks


@wrong("StreamShard", "readers on different ranks collide")
class StreamWithNumbersAdded(StreamByRounds):
    def reader(self):
        return self.rank + worker()[0], self.ranks * worker()[1]


@wrong("StreamShard", "different numbers of batches")
class StreamToTheEnd(StreamByRounds):
    def __iter__(self):
        reader, readers = self.reader()
        return islice(self.stream, reader, None, readers)


@wrong("StreamShard", "process group inside a worker")
class StreamThatAsksTheGroupLate(StreamByRounds):
    def reader(self):
        self.rank = dist.get_rank()
        return super().reader()


@wrong("StreamShard", "where there is no worker")
class StreamThatNeedsWorkers(StreamByRounds):
    def reader(self):
        info = get_worker_info()
        return self.rank * info.num_workers + info.id, self.ranks * info.num_workers


@wrong("StreamShard", "only once in an epoch")
class StreamCountedFirst(StreamByRounds):
    def __iter__(self):
        reader, readers = self.reader()
        size = sum(1 for _ in self.stream)
        return islice(self.stream, reader, size - size % readers, readers)


@wrong("StreamShard", "runs through the stream before it yields")
class StreamAsList(StreamByRounds):
    def __init__(self, stream):
        super().__init__(list(stream))


@wrong("StreamShard", "more than once")
class StreamWithAScout(StreamByRounds):
    def __iter__(self):
        reader, readers = self.reader()
        own = islice(self.stream, reader, None, readers)
        return (item for _, item in zip(rounds(self.stream, readers), own, strict=False))


@wrong("StreamShard", 'one item is ""')
class StreamOfTruthyRounds(StreamByRounds):
    def __iter__(self):
        reader, readers = self.reader()
        return (items[reader] for items in rounds(self.stream, readers) if all(items))


@wrong("StreamShard", "more than an iterable")
class StreamSliced(StreamByRounds):
    def __iter__(self):
        reader, readers = self.reader()
        return iter(self.stream[reader::readers])


@wrong("StreamShard", "second pass is empty")
class StreamOpenedOnce(StreamByRounds):
    def __init__(self, stream):
        super().__init__(iter(stream))
