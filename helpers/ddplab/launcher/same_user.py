"""A loopback socket that accepts connections only from processes of this user."""

import contextlib
import os
import socket
import sys
from pathlib import Path
from typing import Any

import psutil

Address = tuple[str, int]
_ESTABLISHED = "01"


class SameUserSocket(socket.socket):
    """A listening socket that hangs up on other users, before it has read anything of theirs."""

    def accept(self) -> tuple[socket.socket, Any]:
        while True:
            connection, peer = super().accept()
            if is_this_user(peer, connection.getsockname()):
                return connection, peer
            print("ddplab: refused a debugger that isn't this user's.", file=sys.stderr)
            connection.close()


def is_this_user(client: Address, server: Address) -> bool:
    """Whether this user owns the client's end of a connection. False if that can't be told."""
    if sys.platform == "linux":
        return _owner_on_linux(client, server) == os.geteuid()
    return is_held_by_this_user(client, server)


def _owner_on_linux(client: Address, server: Address) -> int | None:
    # The kernel's table also knows the sockets of processes that can't be inspected, as sshd's.
    for table, prefix in (("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff")):
        ends = [_in_hex(prefix + socket.inet_aton(host), port) for host, port in (client, server)]
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                # A socket that its process has closed has no inode, and is listed as root's.
                if row[1:4] == [*ends, _ESTABLISHED] and row[9] != "0":
                    return int(row[7])
    return None


def _in_hex(host: bytes, port: int) -> str:
    return "".join(f"{word:08X}" for word in memoryview(host).cast("I")) + f":{port:04X}"


def is_held_by_this_user(client: Address, server: Address) -> bool:
    user = psutil.Process().username()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.username() == user and any(
                (held.laddr, held.raddr) == (client, server)
                for held in process.net_connections("tcp4")
            ):
                return True
    return False
