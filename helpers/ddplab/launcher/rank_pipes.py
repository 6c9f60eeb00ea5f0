"""The launcher's ends of the ranks' pipes, and the threads that drain them."""

import contextlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ddplab.launcher.output import Output
from ddplab.trace.events import Rank

# Past this, ranks that report faster than we can read have to wait, and memory stays bounded.
_CHUNKS_QUEUED = 256
_FULL_QUEUE_SECONDS = 0.02
# A reader that wakes for every report takes the ranks' cores from them. So in a long launch it lets
# reports gather for this long, unless they come fast enough to fill a pipe.
GATHER_SECONDS = 0.2
_SMALL_CHUNK = 1 << 15


class RankPipes:
    """Puts each rank's output in its `Output`, and its events in `chunks`, where b"" ends them."""

    def __init__(self) -> None:
        self.chunks: queue.Queue[tuple[Rank, bytes]] = queue.Queue(_CHUNKS_QUEUED)
        self.long_after = math.inf  # the `time.monotonic()` from which reports may gather
        self.is_listening = True
        self._readers: list[threading.Thread] = []

    @contextlib.contextmanager
    def opened(
        self, outputs: Sequence[Output], read_ends: Sequence[list[int]] = ()
    ) -> Iterator[list[list[int]]]:
        """Each rank's writing ends, for events and for output, to hand over within the block.

        The first ranks may have pipes already. Their `read_ends` are taken out of the lists.
        """
        pipes: list[list[int]] = []
        try:
            for rank, output in enumerate(outputs):
                deliveries = partial(self._queue, rank), output.add
                if rank < len(read_ends):
                    for deliver in deliveries:
                        self._listen(read_ends[rank].pop(0), deliver)
                else:
                    pipes.append([self._new_pipe(deliver) for deliver in deliveries])
            yield pipes
        finally:
            for fd in (fd for pair in pipes for fd in pair):
                os.close(fd)

    def wait_until_drained(self) -> None:
        for reader in self._readers:
            reader.join(1)  # a process that is still alive may hold the pipe

    def _queue(self, rank: Rank, chunk: bytes) -> None:
        while self.is_listening:
            with contextlib.suppress(queue.Full):
                self.chunks.put((rank, chunk), timeout=_FULL_QUEUE_SECONDS)
                break
        if 0 < len(chunk) < _SMALL_CHUNK and time.monotonic() > self.long_after:
            time.sleep(GATHER_SECONDS)

    def _new_pipe(self, deliver: Callable[[bytes], None]) -> int:
        read_end, write_end = os.pipe()
        self._listen(read_end, deliver)
        return write_end

    def _listen(self, read_end: int, deliver: Callable[[bytes], None]) -> None:
        """Have a thread drain the pipe into `deliver`, ending with b""."""

        def drain() -> None:
            with open(read_end, "rb", buffering=0) as pipe:
                while chunk := pipe.read(1 << 16):
                    deliver(chunk)
            deliver(b"")

        self._readers.append(threading.Thread(target=drain, daemon=True))
        self._readers[-1].start()
