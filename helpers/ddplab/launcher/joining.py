"""A process of a script that starts its own ranks: it becomes a rank in `init_process_group`."""

import contextlib
import os
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from ddplab.instrument import simulated_gpus
from ddplab.instrument.link import EmulatedLink
from ddplab.instrument.patching import find, patch
from ddplab.instrument.targets.communication import NEW_PROCESS_GROUP
from ddplab.instrument.targets.launching import CREATE_STORE
from ddplab.instrument.watching import watching
from ddplab.launcher import channel, interpreter, pdb_prompt, rendezvous, stacks
from ddplab.launcher.arguments import MAX_WORLD_SIZE
from ddplab.launcher.roster import Child, Joining, Left, Seat
from ddplab.launcher.spec import LaunchFolder
from ddplab.trace.events import Ending, Rank, Refusal, Started
from ddplab.trace.pipe import LateSender
from ddplab.trace.sites import Sites

# A rank that has returned stays for its peers' sake. Unless torch's spawn started it, its parent
# may be waiting for it alone, so it stays only this long.
_LINGER_SECONDS = 10.0


class Member:
    """This process's part in the job. A forked child inherits it, and calls `become`."""

    def __init__(self, folder: LaunchFolder) -> None:
        self.folder = folder
        self.spec = spec = folder.load()
        self.sites = Sites(spec.sources, spec.cwd)
        self._send = LateSender()
        self.become(None)
        if spec.simulated_gpus:
            simulated_gpus.simulate(spec.simulated_gpus, self._send, self.sites, True)
        patch(CREATE_STORE, lambda create: partial(self._create_store, create))
        patch(NEW_PROCESS_GROUP, lambda create: partial(self._create_group, create))

    def become(self, child: Child | None) -> None:
        """Be this child from now on. None is for a process that can't be a rank."""
        self.child = child
        self.rank: Rank | None = None
        self._pid = os.getpid()
        self._watching = contextlib.ExitStack()
        self._launcher: Connection | None = None
        self._send.reopen()

    def tell(self, message: Any) -> None:
        """Send the launcher a message, and wait until it lets this process go on."""
        with channel.connect(self.folder.roster, message) as connection:
            connection.poll(None)

    def end(self, ending: Ending) -> None:
        if self._pid != os.getpid():
            return
        if self.rank is not None:
            self._watching.close()
            interpreter.flush_c_streams()
            self._send(ending)
        elif self.child and self.child.index is not None:
            self.tell(Left(self.child, self._pid, ending))

    def wait_for_peers(self) -> None:
        """Leaving now would break the connections of the ranks that are still working."""
        if self._launcher and self.child:
            self._launcher.poll(None if self.child.by_spawn else _LINGER_SECONDS)

    def _create_store(
        self, create: Any, host: str, port: int, rank: Rank, size: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self.rank is None:
            self._join(rank, size, port)
        elif self._pid != os.getpid():  # a rank's own child, such as one that saves checkpoints
            return create(host, port, rank, size, *args, **kwargs)
        return self._store.connect(
            lambda port: create(rendezvous.HOST, port, rank, size, *args, **kwargs)
        )

    def _create_group(self, create: Any, size: int, rank: Rank, *args: Any, **kwargs: Any) -> Any:
        if self.rank is None and size > 0:  # through a file, or a store of the script's own
            self._join(rank, size, None)
            create = find(NEW_PROCESS_GROUP)  # which is now watched
        return create(size, rank, *args, **kwargs)

    def _join(self, rank: Rank, size: int, port: int | None) -> None:
        child = self._checked(rank, size)
        self._launcher = channel.connect(
            self.folder.roster, Joining(child, self._pid, rank, size, port)
        )
        seat: Seat = self._launcher.recv()
        events, output = recv_handle(self._launcher), recv_handle(self._launcher)
        folder, self.rank = LaunchFolder(seat.folder), seat.rank
        interpreter.move_output(output)
        stacks.enable(folder, seat.rank)
        pdb_prompt.name_this_process(f"rank {seat.rank}")
        self._send.connect(events)
        self._store = rendezvous.LoopbackStore(folder, serve=seat.is_first)
        spec = self.spec
        link = spec.network and EmulatedLink(spec.network, folder.bookings, seat.rank)
        self._watching.enter_context(
            watching(seat.rank, self._send, self.sites, spec.began, spec.in_outline, link=link)
        )
        self._send(Started(self._pid))
        if None not in (port, seat.port) and port != seat.port:
            raise _refusal(
                f"this rank looks for the others on port {port}, and another on port {seat.port}, "
                "so they would never meet. Choose the port once, before starting the ranks."
            )
        self.spec.prepare_debugging(seat.rank)

    def _checked(self, rank: Rank, size: int) -> Child:
        child = self.child
        if child is None or self._pid != os.getpid():
            raise _refusal(
                "ddplab can't watch a rank in a pool's worker or in a bare os.fork(). Start the "
                "ranks with torch.multiprocessing.spawn or multiprocessing.Process."
            )
        if not 0 <= rank < size:
            raise _refusal(f"init_process_group was given rank {rank} in a world of {size}.")
        if size > MAX_WORLD_SIZE:
            raise _refusal(f"ddplab runs at most {MAX_WORLD_SIZE} ranks, and this asks for {size}.")
        if child.at_most is None or size <= child.at_most:
            return child
        if child.index is None:
            raise _refusal(
                f"this process joins a group of {size}, and has started no other with "
                "multiprocessing. If the script leaves that to torchrun or to subprocess, as "
                f"Lightning does, have ddplab start the ranks: ddplab run --no-own-ranks -n {size}."
            )
        raise _refusal(
            f"the world size is {size}, and mp.spawn was given nprocs={child.at_most}, so the "
            "group would never be complete. If the others are on other machines, record the job "
            "there with ddplab.record."
        )


def _refusal(text: str) -> ValueError:
    return Refusal("no-group").attach(ValueError(text))
