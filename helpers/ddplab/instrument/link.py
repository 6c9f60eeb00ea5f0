"""Makes a rank's calls last as long as they would on an emulated link.

The real call is made at once, and moves the real data. Only the news that it is complete is held
back. A collective gets a handle of ours, which a thread completes on time, so DDP's C++ code and
futures see the delay too. A send or a recv has no future in gloo, so its own `wait` is prolonged.
"""

import _thread
import time
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ddplab.instrument import operators, torch_private
from ddplab.instrument.hooks import hidden
from ddplab.instrument.patching import patch
from ddplab.link.network import Network, SharedBookings
from ddplab.link.traffic import Share, share_of
from ddplab.trace.events import POINT_TO_POINT, Group, Rank


@dataclass
class _Transfer:
    """This rank's side of one call. `key` is set once the links are booked."""

    group: Group
    op: str
    peer: Rank | None
    tag: int
    share: Share
    began: float
    key: tuple[Hashable, int] | None = None  # a kind of call, and this one's number


class EmulatedLink:
    """One rank's end of the links. Create it before the hooks that watch `Work.wait`."""

    def __init__(self, network: Network, bookings: Path, rank: Rank) -> None:
        self._network, self._rank = network, rank
        self._bookings = SharedBookings(bookings)
        self._counts: Counter[Hashable] = Counter()
        self._messages: dict[dist.Work, _Transfer] = {}
        self._collectives: dict[dist.Work, Future[Any]] = {}  # running, or failed
        self._unreported: list[BaseException] = []
        patch("torch.distributed:Work.wait", self._prolonged)
        torch_private.after_functional_wait(self._raise_unreported)

    def carrying(
        self, name: str, redispatch: Callable[..., Any], parameters: list[str]
    ) -> Callable[..., Any]:
        """What to call in place of this c10d operator's `redispatch`."""

        @hidden
        def carry(keys: Any, *args: Any) -> Any:
            # Booked first, since a peer's real call can end as soon as this one is made.
            transfer = self._begin(name, dict(zip(parameters, args, strict=False)))
            try:
                result = redispatch(keys, *args)
            except Exception:  # PyTorch has refused it
                self._withdraw(transfer)
                raise
            return self._delayed(transfer, result)

        return carry

    @torch_private.outside_dynamo
    def _begin(self, name: str, arguments: dict[str, Any]) -> _Transfer:
        process_group = torch_private.unbox_group(arguments["process_group"])
        members = tuple(dist.get_process_group_ranks(process_group))
        group = Group(process_group.group_name, members)
        if not all(map(torch_private.is_in_host_memory, operators.payload(name, arguments))):
            raise RuntimeError(
                "An emulated link carries only tensors on the CPU. To try a GPU script on it, add "
                "--simulated-gpus."
            )
        call = operators.describe(name, arguments, group)
        op, peer = call["op"], call["peer"]
        pieces = operators.all_to_all_pieces(name, arguments, len(members))
        share = share_of(op, self._rank, members, call["bytes"], peer, pieces)
        transfer = _Transfer(group, op, peer, call["tag"], share, time.monotonic())
        if op != "recv" or peer is not None:
            self._book(transfer)
        return transfer

    @torch_private.outside_dynamo
    def _delayed(self, transfer: _Transfer, result: Any) -> Any:
        """The operator's result, with a handle that is complete only when the link has finished."""
        boxed = result[-1] if isinstance(result, tuple) else result
        if boxed is None:  # a monitored barrier, which has blocked already
            self._sleep_out(transfer)
        elif transfer.op in POINT_TO_POINT:
            self._messages[torch_private.unbox_work(boxed)] = transfer
        else:
            boxed = self._held_back(transfer, torch_private.unbox_work(boxed)).boxed()
        return (*result[:-1], boxed) if isinstance(result, tuple) else boxed

    def _book(self, transfer: _Transfer) -> None:
        kind: tuple[Any, ...] = (transfer.group.name, transfer.group.ranks)
        ranks = len(transfer.group.ranks)
        if transfer.op in POINT_TO_POINT:
            ends = (self._rank, transfer.peer)[:: 1 if transfer.op == "send" else -1]
            kind, ranks = (*kind, ends, transfer.tag), 2
        with self._bookings.locked() as bookings:
            self._counts[kind] += 1
            transfer.key = kind, self._counts[kind]
            bookings.arrive(self._network, transfer.key, ranks, transfer.share, transfer.began)

    @torch_private.outside_dynamo
    def _withdraw(self, transfer: _Transfer) -> None:
        if transfer.key:
            with self._bookings.locked() as bookings:
                self._counts[transfer.key[0]] -= 1
                bookings.withdraw(transfer.key, transfer.share, transfer.began)

    def _sleep_out(self, transfer: _Transfer) -> None:
        with self._bookings.locked() as bookings:
            end = bookings.leave(self._network, transfer.key, transfer.share, time.monotonic())
        time.sleep(max(end - time.monotonic(), 0))

    def _held_back(self, transfer: _Transfer, real: dist.Work) -> dist.Work:
        outcome: Future[Any] = Future()
        gate: torch.futures.Future[None] = torch.futures.Future()
        # An error raised in a callback is the only kind from Python that C++ takes for one.
        ours = torch_private.work_from_future(gate.then(lambda _: outcome.result()))
        self._collectives[ours] = outcome
        in_inference = torch.is_inference_mode_enabled()

        def complete() -> None:
            try:
                # gloo makes some calls' last copy in the thread that waits.
                with torch.inference_mode(in_inference), torch.no_grad():
                    self._real_wait(real)
                self._sleep_out(transfer)
                outcome.set_result(_tensors_of(real))
            except Exception as error:
                self._unreported.append(error)
                outcome.set_exception(error)
            gate.set_result(None)
            if not outcome.exception():
                del self._collectives[ours]

        _thread.start_new_thread(complete, ())  # a Thread's start would wait until it runs
        return ours

    def _prolonged(self, real_wait: Callable[..., bool]) -> Callable[..., bool]:
        self._real_wait = real_wait

        @wraps(real_wait)
        @hidden
        def prolonged(work: dist.Work, timeout: timedelta = timedelta(0)) -> bool:
            if outcome := self._collectives.get(work):
                self._await(outcome, timeout)
                return real_wait(work)
            if not (transfer := self._messages.pop(work, None)):
                # A handle of ours refuses a time limit, and needs none once it is complete.
                return real_wait(work) if work.is_completed() else real_wait(work, timeout)
            done = real_wait(work, timeout)
            if transfer.key is None:  # a recv from any rank
                transfer.peer = transfer.group.ranks[torch_private.source_rank(work)]
                self._book(transfer)
            self._sleep_out(transfer)
            return done

        return prolonged

    def _await(self, outcome: Future[Any], timeout: timedelta) -> None:
        if not wait([outcome], timeout.total_seconds() or None).done:
            raise RuntimeError("Operation timed out!")  # as gloo says it
        if error := outcome.exception():
            self._unreported = [other for other in self._unreported if other is not error]
            raise error

    def _raise_unreported(self) -> None:
        """DTensor waits in C++, where a handle of ours ends without raising its error."""
        if self._unreported:
            raise self._unreported.pop(0)


def _tensors_of(real: dist.Work) -> Any:
    with suppress(RuntimeError):  # gloo has no future for a reduce-scatter
        return real.get_future().value()
    return []
