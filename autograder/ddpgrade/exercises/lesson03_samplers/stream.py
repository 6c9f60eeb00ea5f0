"""A stream shared out over ranks and their loader workers, which are real processes."""

import math
import multiprocessing
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from ddpgrade.exercises.lesson03_samplers.oracle import shown
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.words import brief, listed

_TOO_FAR = "the stream was read far ahead"
_LONG = 100_000
_CAN_FORK = "fork" in multiprocessing.get_all_start_methods()


@dataclass
class _Stream:
    """Can be looped over again and again, and has neither a length nor positions."""

    items: list[str]

    def __iter__(self) -> Iterator[str]:
        yield from self.items


class _Endless:
    def __iter__(self) -> Iterator[str]:
        yield from map(str, range(_LONG))
        raise RuntimeError(_TOO_FAR)


@dataclass
class _Reader(IterableDataset[Any]):
    """Yields one report from each worker, so that one set of workers serves every case."""

    shards: list[Any]
    limit: int  # a shard may never end

    def __iter__(self) -> Iterator[Any]:
        yield [[list(islice(shard, self.limit)) for _ in range(2)] for shard in self.shards]


def _leave_the_group(worker_id: int) -> None:
    # A forked worker inherits the group by luck. A spawned one has none, but takes seconds.
    dist.group.WORLD = None


def _read(answer: Answer, streams: list[list[str]], workers: int) -> list[list[Any]] | Wrong:
    """For 0 and for `workers` workers: by worker, by stream, what two passes yielded."""
    # More workers than cores draws a warning, which would be shown as the student's output.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if _CAN_FORK:  # spawned workers would do too, but each takes seconds to start
        multiprocessing.set_start_method("fork", force=True)
    endless = answer(_Endless())
    if not isinstance(endless, IterableDataset):
        return Wrong("it must be an IterableDataset.", "Otherwise a loader tries to index it.")
    next(iter(endless), None)
    reports = []
    for count in (0, workers):
        reader = _Reader([answer(_Stream(items)) for items in streams], 2 * len(streams[0]))
        loader = DataLoader(reader, None, num_workers=count, worker_init_fn=_leave_the_group)
        reports.append(list(loader))
    return reports


def _explain(error: LaunchError) -> Wrong | None:
    text = "\n".join([str(error), *error.tracebacks.values()])
    if _TOO_FAR in text:
        return Wrong(
            "it runs through the stream before it yields anything.",
            f"It had taken {_LONG:,} items and yielded none.",
            "A reader goes through the stream only once in an epoch, so it can neither store it "
            "nor count it first. Yield as you go.",
        )
    if "has not been initialized" in text:
        return Wrong(
            "it asks for the process group inside a worker.",
            "A worker is not a rank. Which method runs in the rank, before the workers start?",
        )
    if "'NoneType' object has no attribute" in text and ("'id'" in text or "'num_workers'" in text):
        return Wrong(
            "it fails where there is no worker.",
            "get_worker_info() returns None in the rank itself: in __init__, and everywhere with "
            "num_workers=0.",
        )
    if "'_Stream'" in text or "'_Endless'" in text:
        return Wrong(
            "it treats the stream as more than an iterable.",
            error.diagnosis.cause,
            "A stream has no len() and no positions. You can loop over it, or call iter() on it.",
        )
    return None


@exercise(
    id="StreamShard",
    timeout=30 if _CAN_FORK else 100,
    hints=[
        "Think of readers, not ranks: every worker of every rank is one. How many are there, and "
        "how can each get a different number, from 0 up?",
        "It is lesson 1's nodes and local ranks again: rank * workers + worker id. Note the rank "
        "in __init__ and ask about the worker in __iter__. No worker counts as one, with id 0.",
        "Collect items until you have a round of one for each reader, yield your own, and start "
        "a new round. A round that the stream leaves unfinished is then never dealt.",
    ],
)
def stream_shard(trial: Trial) -> None:
    ranks = trial.world_size
    workers = 3 if ranks == 2 else 2  # unlike the world size, so that a mix-up shows
    full = ranks * workers * trial.randint(3, 4)
    streams = [
        [f"line {number}" for number in torch.randperm(size, generator=trial.generator).tolist()]
        for size in (full, full + 1, full + ranks, full + ranks * workers - 1, 1)
    ]
    by_rank = trial.run(_read, streams, workers, explain=_explain).results
    for outcome in by_rank:
        if isinstance(outcome, Wrong):
            raise outcome
    for count, reports in zip((0, workers), zip(*by_rank, strict=True), strict=True):
        for case, items in enumerate(streams):
            setting = f"With a stream of {len(items)}, {ranks} ranks and num_workers={count}"
            first, second = (
                [[report[case][turn] for report in rank] for rank in reports] for turn in (0, 1)
            )
            _judge_pass(setting, items, first)
            if _everything(first) and not _everything(second):
                raise Wrong(
                    "the second pass is empty.",
                    f"{setting}, only the first epoch had data. Start the stream anew each time.",
                )
            _judge_pass(f"{setting}, on the second pass", items, second)


def _everything(hands: list[list[list[Any]]]) -> list[Any]:
    return [item for rank in hands for worker in rank for item in worker]


def _judge_pass(setting: str, items: list[str], hands: list[list[list[Any]]]) -> None:
    """`hands[rank][worker]` is what that reader yielded."""
    for item in _everything(hands):
        if not isinstance(item, str) or item not in items:
            raise Wrong(
                "it must yield the stream's items, one at a time.",
                f"The stream holds strings such as {items[0]!r}, and it yielded {brief(item)}.",
            )
    for item, times in Counter(_everything(hands)).items():
        if times > 1:
            raise _repeated(setting, item, hands)
    readers = len(hands) * len(hands[0])
    lost = [item for item in items if item not in _everything(hands)]
    if len(lost) >= readers:
        raise Wrong(
            "too many items are left out.",
            f"{setting}, no one read {shown(lost)}.",
            f"With {readers} readers, at most {readers - 1} may be lost.",
        )
    counts = [[len(hand) for hand in rank] for rank in hands]
    for batch_size in range(1, len(items) + 1):
        steps = [sum(math.ceil(count / batch_size) for count in rank) for rank in counts]
        if len(set(steps)) > 1:
            raise Wrong(
                "the ranks get different numbers of batches.",
                f"{setting}, the ranks' readers yielded {listed(counts)} items.",
                f"At batch_size={batch_size} that is {listed(steps)} batches, and training would "
                "hang. What should happen to an unfinished round?",
            )


def _repeated(setting: str, item: str, hands: list[list[list[Any]]]) -> Wrong:
    holders = [
        (rank, worker)
        for rank, workers in enumerate(hands)
        for worker, hand in enumerate(workers)
        if item in hand
    ]
    if len(holders) == 1:
        return Wrong("a reader yields an item twice.", f"{setting}, {item!r} was repeated.")
    if len(hands[0]) == 1:
        return Wrong(
            "different ranks read the same items.",
            f"{setting}, {item!r} went to ranks {listed(rank for rank, _ in holders)}.",
        )
    who = listed(f"rank {rank}'s worker {worker}" for rank, worker in holders)
    seen = f"{setting}, {item!r} was read by {who}."
    if len({rank for rank, _ in holders}) == 1:
        return Wrong(
            "a rank's workers read the same items.",
            seen,
            "Each runs __iter__ on its own copy. Where and when can it learn which one it is?",
        )
    return Wrong("readers on different ranks collide.", seen, "Has each a number of its own?")
