"""The grader's end of the judges: starting them, and carrying their requests to a sandbox."""

import contextlib
import queue
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from ddpgrade.classroom.autograde.mirror import new_folder
from ddpgrade.classroom.autograde.rank_host_client import RankHostClient
from ddpgrade.classroom.autograde.sandbox import MB, Sandbox
from ddpgrade.classroom.autograde.scoring import CheckOutcome
from ddpgrade.classroom.course import NotGraded
from ddplab.launcher.processes import kill_tree, python_running


class Judge:
    """One judge's process, which works in a copy of the master's folder."""

    def __init__(self, master_folder: Path, sandbox: Sandbox) -> None:
        self.home = new_folder()
        self.home.mkdir(mode=0o700)
        work = self.home / "work"
        work.mkdir()
        if master_folder.is_dir():
            notebooks = shutil.ignore_patterns("*.ipynb", ".ipynb_checkpoints")
            shutil.copytree(master_folder, work, ignore=notebooks, dirs_exist_ok=True)
        self.memory = sandbox.memory_mb * MB
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the judge)
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(self.home / "cache")}
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                python_running(f"{__package__}.main:main", str(theirs.fileno()), str(self.home)),
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                cwd=work,
                env=sandbox.environment(self.home) | cache,
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self.busy = False  # it was left in the middle of a request, and can take no other

    def load(self, exercises: Collection[str], host: RankHostClient) -> None:
        if problem := self._request(("load", sorted(exercises)), host):
            raise NotGraded(f"the checks don't load: {problem}")

    def check(
        self, id: str, file: str, options: dict[str, Any], host: RankHostClient
    ) -> CheckOutcome:
        return self._request(("check", id, file, options, host.folder.name), host)

    def close(self) -> None:
        if self.process.poll() is None:
            kill_tree([psutil.Process(self.process.pid)])
        self.process.wait()
        self.connection.close()
        self.log.close()
        shutil.rmtree(self.home, ignore_errors=True)

    def _request(self, request: Any, host: RankHostClient) -> Any:
        self.busy = True
        try:
            self.connection.send(request)
            while True:
                while not self.connection.poll(0.1):
                    host.watch()
                    if psutil.Process(self.process.pid).memory_info().rss > self.memory:
                        raise NotGraded("its check needs more memory than c.Sandbox.memory_mb")
                kind, content = self.connection.recv()
                if kind == "done":
                    self.busy = False
                    return content
                self.connection.send_bytes(host.ask(content))
        except (EOFError, ConnectionError, psutil.Error):
            self.log.seek(0)
            said = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise NotGraded(f"the judge's process ended ({said or 'it was killed'})") from None


class Judges:
    """A lesson's judges. Each takes seconds to load PyTorch, so each serves many submissions."""

    def __init__(self, master_folder: Path, sandbox: Sandbox) -> None:
        self.master_folder, self.sandbox = master_folder, sandbox
        self.idle: queue.SimpleQueue[Judge] = queue.SimpleQueue()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Judge]:
        try:
            judge = self.idle.get_nowait()
        except queue.Empty:
            judge = Judge(self.master_folder, self.sandbox)
        try:
            yield judge
        finally:
            if judge.busy:
                judge.close()
            else:
                self.idle.put(judge)

    def close(self) -> None:
        while not self.idle.empty():
            self.idle.get().close()
