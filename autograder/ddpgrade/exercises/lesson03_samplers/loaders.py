"""Loaders that share out a dataset over the ranks, and a stream over their worker processes."""

import math
import multiprocessing
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ddpgrade.exercises.lesson03_samplers.sampler import shown
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import expect, unless_wrong
from ddpgrade.kit.trial import tampered
from ddpgrade.kit.words import brief, listed

Batches = list[list[int]]  # one rank's samples in an epoch

FOREIGN_BATCHES = "the loader must yield batches of the dataset's items."
SHUFFLED_TWICE = Crash(
    raised("mutually exclusive with shuffle"),
    "the loader is given both a sampler and shuffle=True.",
    "DataLoader refuses that. Which of the two does the shuffling?",
    show="nothing",
)


def _two_epochs(answer: Answer, size: int, batch_size: int, first: int) -> list[Batches] | Wrong:
    """The labels of each batch. The dataset's labels count up from `first`."""
    torch.manual_seed(9000 + dist.get_rank())  # the global generator must not matter
    loader = answer(TensorDataset(torch.zeros(size, 2), first + torch.arange(size)), batch_size)
    if not isinstance(loader, DataLoader):
        what = "None" if loader is None else f"a {type(loader).__name__}"
        return Wrong("it must return a DataLoader.", f"It returned {what}.")
    if not hasattr(loader.sampler, "set_epoch"):
        seen = f"It is a {type(loader.sampler).__name__}, which knows nothing of ranks or epochs."
        return Wrong("loader.sampler has no set_epoch.", f"{seen} What did you pass as sampler=?")
    epochs: list[Batches] = [[], []]
    for epoch, batches in enumerate(epochs):
        loader.sampler.set_epoch(epoch)
        for batch in list(loader):
            match batch:
                case (_, torch.Tensor(ndim=1) as labels):
                    batches.append(labels.tolist())
                case _:
                    seen = f"The items are (input, label) pairs, and one batch was {brief(batch)}."
                    return Wrong(FOREIGN_BATCHES, seen)
    return epochs


@exercise(
    hints=[
        "Two objects: a sampler that picks this rank's indices, and a loader that fetches them.",
        "`DistributedSampler` finds the rank and the world size itself, and its defaults shuffle "
        "and pad. Its seed must be the same on every rank.",
        "Give the `DataLoader` the dataset, the batch size as it is, and `sampler=`. Leave its own "
        "`shuffle` and `drop_last` alone.",
    ],
)
def make_loader(trial: Trial) -> None:
    ranks, batch_size = trial.world_size, trial.randint(4, 6)
    # One sample past a full step, where shards without padding differ in their step counts.
    sizes = [(ranks * batch_size * 4 + 1, batch_size), (ranks * 24, 7)]
    label = trial.randint(1000, 10**9)
    cases = [(size, batch_size, label) for size, batch_size in sizes]
    by_case = trial.run_each(_two_epochs, cases, crashes=[SHUFFLED_TWICE])
    for (size, batch_size), by_rank in zip(sizes, by_case, strict=True):
        setting = f"With {size} samples, {ranks} ranks and batch_size={batch_size}"
        first, second = (
            _judge_epoch(setting, size, batch_size, [_indices(own, label, size) for own in epoch])
            for epoch in zip(*unless_wrong(by_rank), strict=True)
        )
        for rank, (before, after) in enumerate(zip(first, second, strict=True)):
            for read in (before, after):
                # The last may be padding, which is out of order even without a shuffle.
                seen = f"{setting}, rank {rank} read {shown(read)}."
                expect(read[:-1] != sorted(read[:-1]), "it doesn't shuffle.", seen)
            if before == after or (ranks > 1 and set(before) == set(after)):
                seen = f"{setting}, rank {rank} read the same samples in epochs 0 and 1."
                raise Wrong("the shards don't change with set_epoch.", seen)


def _indices(labels: Batches, first: int, size: int) -> Batches:
    """The positions in the dataset of the samples with these labels."""
    known = all(label in range(first, first + size) for label in chain(*labels))
    expect(known, FOREIGN_BATCHES, "A batch held a label that no item has.")
    return [[label - first for label in batch] for batch in labels]


def _judge_epoch(
    setting: str, size: int, batch_size: int, by_rank: Sequence[Batches]
) -> list[list[int]]:
    """Each rank's samples, if together they make a sound epoch."""
    for rank, batches in enumerate(by_rank):
        sizes = [len(batch) for batch in batches]
        if set(sizes[:-1]) - {batch_size} or max(sizes, default=0) > batch_size:
            seen = f"{setting}, rank {rank}'s batches held {shown(sizes)} samples."
            advice = "batch_size is what one rank takes in a step."
            raise Wrong("the batches have the wrong size.", seen, advice)
    steps = [len(batches) for batches in by_rank]
    seen = f"{setting}, they got {listed(steps)}. Training would hang."
    expect(len(set(steps)) == 1, "the ranks get different numbers of batches.", seen)
    shards = [list(chain(*batches)) for batches in by_rank]
    if len(shards) > 1 and all(set(shard) == set(shards[0]) for shard in shards):
        seen = f"{setting}, each read the same {len(shards[0])}. Does the sampler know its rank?"
        raise Wrong("every rank reads the same samples.", seen)
    read, padding = list(chain(*shards)), -size % len(shards)
    missing = sorted(set(range(size)) - set(read))
    if (repeats := len(read) - len(set(read))) > padding:
        raise Wrong(
            "the shards overlap by more than padding.",
            f"{setting}, {repeats} reads were repeats, where padding explains {padding}, and "
            f"{len(missing)} samples were never read.",
            "Do all ranks deal from the same shuffled list?",
        )
    seen = f"{setting}, no rank read {shown(missing)}. Is something dropping them?"
    expect(not missing, "some samples are never read.", seen)
    return shards


CAN_FORK = "fork" in multiprocessing.get_all_start_methods()
READ_AHEAD_LIMIT = 100_000


class ReadTooFar(RuntimeError):
    """An answer took `READ_AHEAD_LIMIT` items of a stream before it yielded one."""


def _endless() -> Iterator[str]:
    yield from map(str, range(READ_AHEAD_LIMIT))
    raise ReadTooFar("the stream was read far ahead")


@dataclass
class _Stream:
    """An iterable with neither a length nor positions. Without `items`, it seems endless."""

    items: list[str] | None = None
    starts: int = 0  # how often its first item was asked for

    def __iter__(self) -> Iterator[str]:
        self.starts += 1
        yield from _endless() if self.items is None else self.items


class Pass(NamedTuple):
    """What one reader yielded in an epoch, and how often it started the stream for that."""

    items: list[Any]
    starts: int


@dataclass
class _TwoPasses(IterableDataset[Any]):
    """One item from each worker: two passes over every shard. So the workers start only once."""

    shards: list[tuple[Iterable[Any], _Stream]]
    limit: int  # a shard may never end

    def __iter__(self) -> Iterator[Any]:
        yield [[self._one_pass(*shard) for _ in range(2)] for shard in self.shards]

    def _one_pass(self, shard: Iterable[Any], stream: _Stream) -> Pass:
        stream.starts = 0
        return Pass(list(islice(shard, self.limit)), stream.starts)


def _leave_the_group(worker_id: int) -> None:
    # A forked worker inherits the group by luck. A spawned one has none, but takes seconds.
    dist.group.WORLD = None


def _read(answer: Answer, streams: list[list[str]], workers: int) -> list[Any] | Wrong:
    """By worker and then by stream, what two passes yielded."""
    # More workers than cores draws a warning, which would be shown as the student's output.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if CAN_FORK:
        multiprocessing.set_start_method("fork", force=True)
    endless = answer(_Stream())
    if not isinstance(endless, IterableDataset):
        return Wrong("it must be an IterableDataset.", "Otherwise a loader tries to index it.")
    next(iter(endless), None)
    passes = _TwoPasses(
        [(answer(stream), stream) for stream in map(_Stream, streams)], 2 * len(streams[0])
    )
    return list(DataLoader(passes, None, num_workers=workers, worker_init_fn=_leave_the_group))


BROKEN_STREAMS = [
    Crash(
        raised(ReadTooFar),
        "it runs through the stream before it yields anything.",
        f"It had taken {READ_AHEAD_LIMIT:,} items and yielded none.",
        "A reader goes through the stream only once in an epoch, so it can neither store it "
        "nor count it first. Yield as you go.",
        show="nothing",
    ),
    Crash(
        raised("has not been initialized"),
        "it asks for the process group inside a worker.",
        "A worker is not a rank. Which method runs in the rank, before the workers start?",
        show="nothing",
    ),
    Crash(
        [raised("'NoneType' object has no attribute"), raised("'id'", "'num_workers'")],
        "it fails where there is no worker.",
        "get_worker_info() returns None in the rank itself: in __init__, and everywhere with "
        "num_workers=0.",
        show="nothing",
    ),
    Crash(
        raised(repr(_Stream.__name__)),
        "it treats the stream as more than an iterable.",
        "A stream has no len() and no positions. You can loop over it, or call iter() on it.",
    ),
]


@exercise(
    id="StreamShard",
    timeout=30 if CAN_FORK else 100,
    hints=[
        "Think of readers, not ranks: every worker of every rank is one. How many are there, and "
        "how can each get a different number, from 0 up?",
        "Number the readers `rank * workers + worker_id`. Store the rank in `__init__`, and call "
        "`get_worker_info()` in `__iter__`. A rank without workers counts as one worker with id 0.",
        "Read one item for each reader, yield the one at this reader's number, and repeat. If the "
        "stream ends before every reader has an item, stop without yielding from that round.",
    ],
)
def stream_shard(trial: Trial) -> None:
    ranks = trial.world_size
    workers = 3 if ranks == 2 else 2  # unlike the world size, so that a mix-up shows
    full = ranks * workers * trial.randint(3, 4)
    sizes = full, full + 1, full + ranks, full + ranks * workers - 1, 1
    start = trial.randint(100, 10**5)
    streams = [[f"line {start + number}" for number in trial.randperm(size)] for size in sizes]
    streams.append([*streams[0][:ranks], "", *streams[0][ranks + 1 :]])  # an item that is falsy
    by_count = trial.run_each(_read, [(streams, 0), (streams, workers)], crashes=BROKEN_STREAMS)
    for count, by_rank in zip((0, workers), map(unless_wrong, by_count), strict=True):
        if any(len(own) != max(count, 1) for own in by_rank):
            raise tampered()
        for case, items in enumerate(streams):
            setting = f"With a stream of {len(items)}, {ranks} ranks and num_workers={count}"
            setting += ' (one item is "")' * ("" in items)
            first, second = (
                [[worker[case][turn].items for worker in own] for own in by_rank] for turn in (0, 1)
            )
            _judge_pass(setting, items, first)
            if any(chain(*first)) and not any(chain(*second)):
                seen = f"{setting}, only the first epoch had data. Start the stream anew each time."
                raise Wrong("the second pass is empty.", seen)
            _judge_pass(f"{setting}, on the second pass", items, second)
            starts = max(each.starts for worker in chain(*by_rank) for each in worker[case])
            seen = f"{setting}, a reader started it {starts} times in one epoch."
            expect(starts <= 1, "it goes through the stream more than once.", seen)


def _judge_pass(setting: str, items: list[str], hands: list[list[list[Any]]]) -> None:
    """`hands[rank][worker]` is what that reader yielded."""
    read = [item for own in hands for hand in own for item in hand]
    for item in read:
        if not isinstance(item, str) or item not in items:
            seen = f"The stream holds strings such as {items[0]!r}, and it yielded {brief(item)}."
            raise Wrong("it must yield the stream's items, one at a time.", seen)
    if repeated := [item for item, times in Counter(read).items() if times > 1]:
        raise _verdict_on_repeat(setting, repeated[0], hands)
    readers, lost = len(hands) * len(hands[0]), [item for item in items if item not in read]
    if len(lost) >= readers:
        limit = f"With {readers} readers, at most {readers - 1} may be lost."
        raise Wrong("too many items are left out.", f"{setting}, no one read {shown(lost)}.", limit)
    counts = [[len(hand) for hand in own] for own in hands]
    for batch_size in range(1, len(items) + 1):
        steps = [sum(math.ceil(count / batch_size) for count in own) for own in counts]
        if len(set(steps)) > 1:
            raise Wrong(
                "the ranks get different numbers of batches.",
                f"{setting}, the ranks' readers yielded {listed(counts)} items.",
                f"At batch_size={batch_size} that is {listed(steps)} batches, and training would "
                "hang.",
                "What should happen to an unfinished round?" if len(items) % readers else "",
            )


def _verdict_on_repeat(setting: str, item: str, hands: list[list[list[Any]]]) -> Wrong:
    holders = [(r, w) for r, own in enumerate(hands) for w, hand in enumerate(own) if item in hand]
    ranks, given = [rank for rank, _ in holders], f"{setting}, {item!r}"
    if len(holders) == 1:
        return Wrong("a reader yields an item twice.", f"{given} was repeated.")
    if len(hands[0]) == 1:
        seen = f"{given} went to ranks {listed(ranks)}."
        return Wrong("different ranks read the same items.", seen)
    who = listed(f"rank {rank}'s worker {worker}" for rank, worker in holders)
    seen = f"{given} was read by {who}."
    if len(set(ranks)) == 1:
        advice = "Each runs __iter__ on its own copy. Where and when can it learn which one it is?"
        return Wrong("a rank's workers read the same items.", seen, advice)
    return Wrong("readers on different ranks collide.", seen, "Has each a number of its own?")
