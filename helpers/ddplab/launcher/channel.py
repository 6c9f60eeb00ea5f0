"""A Unix socket in a launch's private folder, on which a script's processes reach the launcher."""

import contextlib
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any


def connect(path: Path, message: Any) -> Connection:
    """Open a connection with its first message."""
    connection = Client(str(path), "AF_UNIX")
    connection.send(message)
    return connection


class Channel:
    """Calls `receive(first_message, connection)` for each connection in turn, in one thread."""

    def __init__(self, path: Path, receive: Callable[[Any, Connection], None]) -> None:
        if not hasattr(socket, "AF_UNIX"):
            raise OSError("this system has no Unix sockets")
        self._path = path
        self._receive = receive
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=128)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with self._listener:
            while True:
                connection = Connection(self._listener.accept()[0].detach())
                with contextlib.suppress(EOFError, ConnectionError):  # the caller was killed
                    if (message := connection.recv()) is None:
                        return
                    self._receive(message, connection)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            connect(self._path, None).close()
        self._thread.join(5)
