"""The grader's end of the socket to a sandbox's rank host. It carries bytes, and reads none."""

import contextlib
import math
import shutil
import socket
import struct
import subprocess
import time

from ddpgrade.classroom.autograde.mirror import new_folder
from ddpgrade.classroom.autograde.rank_host import LARGEST_REPORT, SOCKET
from ddpgrade.classroom.autograde.sandboxed_process import KernelLost, SandboxedProcess

_LENGTH = struct.Struct("!I")  # as in multiprocessing's `Connection`, whose reads would block


class RankHostClient:
    """Every wait watches the sandbox's limits, so a silent or babbling host holds nothing up."""

    def __init__(self, process: SandboxedProcess) -> None:
        self.process = process
        self.folder = new_folder()  # in the sandbox
        self.allow(math.inf)
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(process.inbox / SOCKET))
        self.socket.settimeout(0.1)

    def close(self) -> None:
        self.socket.close()
        shutil.rmtree(self.folder, ignore_errors=True)  # it is ours to see only without a sandbox

    def allow(self, seconds: float) -> None:
        """Start the clock for one test."""
        self.seconds, self.deadline = seconds, time.monotonic() + seconds

    def watch(self) -> None:
        self.process.watch()
        if time.monotonic() > self.deadline:
            raise KernelLost(f"ran for more than {self.seconds:g} s")

    def ask(self, request: bytes) -> bytes:
        try:
            self._send(_LENGTH.pack(len(request)) + request)
            (length,) = _LENGTH.unpack(self._receive(_LENGTH.size))
            if length > LARGEST_REPORT:
                raise ConnectionError
            return self._receive(length)
        except ConnectionError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.process.wait(1)  # for its exit code
            raise KernelLost("ended the process that starts its ranks") from None

    def _send(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            self.watch()
            with contextlib.suppress(TimeoutError):
                unsent = unsent[self.socket.send(unsent) :]

    def _receive(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            self.watch()
            with contextlib.suppress(TimeoutError):
                if not (chunk := self.socket.recv(min(length - len(data), 1 << 20))):
                    raise ConnectionError
                data += chunk
        return bytes(data)
