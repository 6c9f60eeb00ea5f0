"""A rank's process: it sets itself up, runs the function, reports, and waits to be killed."""

import json
import linecache
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from ddplab.instrument import newer_names, older_faults, simulated_gpus
from ddplab.instrument.endings import ending_of
from ddplab.instrument.link import EmulatedLink
from ddplab.instrument.watching import watching
from ddplab.launcher import (
    apple_gpu,
    children,
    debugging,
    interpreter,
    pdb_prompt,
    preloading,
    processes,
    rendezvous,
    serialization,
    stacks,
)
from ddplab.launcher.capacity import capacity
from ddplab.launcher.spec import LaunchFolder, LaunchSpec
from ddplab.trace.codec import Sender
from ddplab.trace.events import Ending, Rank, Returned, Started
from ddplab.trace.pipe import PipeSender
from ddplab.trace.sites import Sites


def run_spawned() -> NoReturn:
    """The entry point of a fresh interpreter, whose stdout is for events and stderr for output."""
    _run_assigned(events_fd=os.dup(1))


def run_spare() -> NoReturn:
    """The same for one that is started ahead. It loads what a rank may need, and says its pid."""
    processes.die_with_parent()
    events_fd = os.dup(1)
    os.dup2(2, 1)
    preloading.preload()
    os.write(events_fd, str(os.getpid()).encode())
    _run_assigned(events_fd, together=True)


def run_like_spare() -> NoReturn:
    """The same for one that no spare was there for. It loads as much, outside the time limit."""
    events_fd = os.dup(1)
    os.dup2(2, 1)
    preloading.preload()
    _run_assigned(events_fd, together=True)


def _run_assigned(events_fd: int, together: bool = False) -> NoReturn:
    if not (assignment := sys.stdin.readline()):  # the watchdog is gone
        os._exit(1)
    folder, rank = json.loads(assignment)
    if together:
        rendezvous.wait_for_all(LaunchFolder(Path(folder)), rank)
    run(Path(folder), rank, events_fd, output_fd=2)


def run(folder: Path, rank: Rank, events_fd: int, output_fd: int) -> NoReturn:
    """The entry point of a rank that the fork server has just forked."""
    try:
        processes.die_with_parent()
        interpreter.redirect_output(output_fd, output_fd, stdout_errors="backslashreplace")
        main(LaunchFolder(folder), rank, PipeSender(events_fd))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # never unwind into the fork server's code, or run its exit handlers


def main(folder: LaunchFolder, rank: Rank, send: Sender) -> None:
    """Run the launch's function under the recorder, and send how it ended."""
    spec = folder.load()
    sites = Sites(spec.sources, spec.cwd)
    pid = os.getpid()
    ending: Ending
    stacks.enable(folder, rank)
    member = None
    try:
        set_up_process(spec, folder, rank)
        if spec.own_ranks:
            member = children.Children(folder, is_main=True).member
            send(Started(pid))
            ending = _call(spec)
        else:
            rendezvous.prepare(folder, rank, spec.is_script)
            if spec.is_script:
                children.refuse_own_ranks()
            else:
                newer_names.add()
                older_faults.mend()
            link = spec.network and EmulatedLink(spec.network, folder.bookings, rank)
            with watching(rank, send, sites, spec.began, spec.in_outline, spec.findings, link):
                send(Started(pid))
                spec.prepare_debugging(rank)
                if spec.simulated_gpus:
                    simulated_gpus.simulate(spec.simulated_gpus, send, sites, spec.is_script)
                ending = _call(spec)
    except BaseException as error:
        ending = ending_of(error, sites)
    if os.getpid() != pid:  # the function forked, and this is its child
        os._exit(0)
    interpreter.flush_c_streams()
    if member:
        member.end(ending)
    send(ending)
    # Leaving now would break the connections of peers that are still working.
    while True:
        time.sleep(60)


def _call(spec: LaunchSpec) -> Returned:
    fn, args, definitions = serialization.unpack_call(spec.code)
    if spec.init and spec.backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    elif spec.init:
        dist.init_process_group("gloo")
    return Returned(serialization.pack_result(fn(*args), definitions))


def set_up_process(spec: LaunchSpec, folder: LaunchFolder, rank: Rank) -> None:
    """Give this process the caller's environment, folder and paths, and the rank's settings."""
    interpreter.start_afresh(spec.environments[rank], spec.cwd, spec.path, spec.argv)
    if not spec.is_script:  # no exit handlers will run, so temporary files go with the launch
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder.path)
        # What it starts stays its own while it lives, and no other launch takes it for a stray.
        processes.adopt_orphans()
        apple_gpu.hide()
        if os.environ.get("PYTHONBREAKPOINT") is None:
            sys.breakpointhook = debugging.refuse_breakpoint
    else:
        pdb_prompt.install(folder, "the main process" if spec.own_ranks else f"rank {rank}")
    for filename, source in spec.sources.items():
        linecache.cache[filename] = (0, None, list(source.lines), filename)
    if not spec.is_script and spec.world_size > capacity().cores:
        processes.stop_preempting()
