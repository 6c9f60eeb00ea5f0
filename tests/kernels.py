"""A real Jupyter kernel, driven as JupyterLab drives it."""

import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

from jupyter_client.manager import KernelManager
from nbclient import NotebookClient
from traitlets.config import Config


@dataclass
class Reply:
    messages: list = field(default_factory=list)

    def of(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def stream(self, name):
        return "".join(content["text"] for content in self.of("stream") if content["name"] == name)

    @property
    def text(self):
        """All that the cell shows, in plain form."""
        shown = self.of("stream", "display_data", "execute_result")
        return "".join(c.get("text") or c["data"].get("text/plain", "") + "\n" for c in shown)

    @property
    def error(self):
        return "\n".join(line for content in self.of("error") for line in content["traceback"])


@dataclass
class Kernel:
    manager: object
    client: object

    def run(self, code, watched=False):
        """JupyterLab allows `input()` (watched); nbval and nbgrader don't."""
        reply = Reply()
        self.client.execute_interactive(
            code, output_hook=reply.messages.append, allow_stdin=watched, timeout=180
        )
        return reply


@contextmanager
def unix_sockets():
    """A kernel's config. A TCP port that Jupyter picks can be taken before the kernel binds it."""
    with TemporaryDirectory() as folder:  # a test's own folder is too deep for a socket's name
        sockets = {"transport": "ipc", "ip": f"{folder}/kernel"}
        yield Config(KernelManager=Config({} if sys.platform == "win32" else sockets))


def run_all(notebook, folder):
    """Fill in the notebook's outputs, going on after errors."""
    with unix_sockets() as config:
        NotebookClient(notebook, config=config, allow_errors=True).execute(cwd=folder)


@contextmanager
def kernel_in(folder, *, env=None, **settings):
    with unix_sockets() as config:
        manager = KernelManager(config=config, **settings)
        manager.start_kernel(cwd=str(folder), env=env or os.environ)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(timeout=120)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
