"""How a rank's messages are batched and shortened, whichever way they then travel."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any, NamedTuple

from ddplab.trace.events import Event, copy_with
from ddplab.trace.observations import Observation, Span

Message = Event | Span | Observation

_HELD_SECONDS = 0.05


class Shorthand(NamedTuple):
    """Says that from here on, `(number, values)` is `template` with `values` in its `fields`."""

    number: int
    template: Message
    fields: tuple[str, ...]


Item = Message | Shorthand | tuple[int, tuple[Any, ...]]


class Sender:
    """Sends a rank's messages. A call writes at once, so nothing is lost if the rank aborts.

    A subclass says where they go. A forked child, such as a loader worker, sends nothing.
    """

    is_stored = False  # whether somebody may draw the calls later

    def __init__(self) -> None:
        self._open = True
        self._lock = threading.RLock()
        self._is_writing = False
        self._held: deque[Item] = deque()
        self._numbers = itertools.count()
        self._due = 0.0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.close)

    def write(self, items: list[Item]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self._open = False

    def __call__(self, message: Item) -> None:
        self._flush(message, wait=True)

    def soon(self, message: Item) -> None:
        """Send a message with the next write, which is cheaper. For what no diagnosis waits on.

        This never blocks, so a finalizer may call it in the middle of a write.
        """
        if monotonic() > self._due:
            self._flush(message, wait=False)
        elif self._open:
            self._held.append(message)

    def shorthand(self, template: Message, *fields: str, soon: bool = False) -> Callable[..., None]:
        """A function that sends `template` with its arguments in these fields.

        For what comes in every step: plain values are many times cheaper to encode than objects.
        """
        number, hold, flush = next(self._numbers), self._held.append, self._flush
        hold(Shorthand(number, template, fields))

        def send_now(*values: Any) -> None:
            flush((number, values), True)

        def send_soon(*values: Any) -> None:  # `soon`, without the cost of another call
            if monotonic() > self._due:
                flush((number, values), False)
            elif self._open:
                hold((number, values))

        return send_soon if soon else send_now

    def flush_held(self) -> None:
        self._flush(None, wait=True)

    def _flush(self, message: Item | None, wait: bool) -> None:
        if not self._open:
            return
        if message is not None:
            self._held.append(message)
        if not self._lock.acquire(wait):
            return
        # A signal's handler may save a checkpoint, and so send, in the middle of a write.
        was_writing = self._is_writing
        try:
            if not was_writing:
                self._is_writing = True
                self._due = monotonic() + _HELD_SECONDS
                take = self._held.popleft
                self.write([take() for _ in range(len(self._held))])
        finally:
            self._is_writing = was_writing
            self._lock.release()


class Expander:
    """Turns the items that one `Sender` wrote back into messages."""

    def __init__(self) -> None:
        self._shorthands: dict[int, Shorthand] = {}

    def expand(self, items: Iterable[Any]) -> Iterator[Message]:
        for item in items:
            if type(item) is tuple:
                _, template, fields = self._shorthands[item[0]]
                if isinstance(template, Span):
                    yield Span(*item[1])
                else:
                    yield copy_with(template, dict(zip(fields, item[1], strict=True)))
            elif type(item) is Shorthand:
                self._shorthands[item.number] = item
            else:
                yield item
