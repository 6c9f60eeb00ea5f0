"""JupyterLab as `ddplab start` opens it, in headless Chromium. conftest.py makes one `Lab`.

def test_it(lab):
    notebook = lab.open(lab.new_notebook(["print(6 * 7)"]))
    expect(notebook.run(0)).to_contain_text("42")
"""

import json
import os
import secrets
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import nbformat
from playwright.sync_api import Locator, Page, expect

from ddplab.course import lessons_folder, welcome
from ddplab.course.copying import copy_lessons

PATIENCE = 120  # seconds; only a failing test waits that long, and the machine may be very busy
SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension:themes": {"adaptive-theme": True},
}
PANEL = "window.jupyterapp.shell.currentWidget"


@dataclass
class Notebook:
    """An open notebook. Cells are counted from 0, markdown included."""

    page: Page
    path: Path

    def cell(self, index) -> Locator:
        return self.page.locator(".jp-NotebookPanel:visible .jp-Cell").nth(index)

    def output(self, index) -> Locator:
        return self.cell(index).locator(".jp-Cell-outputArea")

    def index(self, words) -> int:
        """The first code cell whose source contains `words`."""
        cells = nbformat.read(self.path, 4).cells
        return next(i for i, c in enumerate(cells) if c.cell_type == "code" and words in c.source)

    def run(self, index) -> Locator:
        """Run a cell, wait for it to finish, and return its output area."""
        self.page.evaluate(f"index => {{ {PANEL}.content.activeCellIndex = index }}", index)
        self.command("notebook:run-cell")
        return self.output(index)

    def start(self, index) -> Locator:
        """Run a cell without waiting for it."""
        self.page.evaluate(f"index => {{ {PANEL}.content.activeCellIndex = index }}", index)
        self.page.evaluate("() => { window.jupyterapp.commands.execute('notebook:run-cell') }")
        return self.output(index)

    def type(self, index, source):
        editor = self.cell(index).locator(".cm-content")
        editor.click()
        self.page.keyboard.press("ControlOrMeta+a")
        self.page.keyboard.insert_text(source)

    def answer(self, index, source) -> Locator:
        """Type an answer, run it, and run the check below it."""
        self.type(index, source)
        self.run(index)
        return self.run(index + 1)

    def command(self, name):
        self.page.evaluate("async name => { await window.jupyterapp.commands.execute(name) }", name)

    def save(self):
        self.page.evaluate(f"() => {PANEL}.context.save()")

    def reload(self):
        self.save()
        self.page.reload()
        self.wait_until_ready()

    def restart_kernel(self):
        self.page.evaluate(f"() => {PANEL}.sessionContext.restartKernel()")
        self.wait_until_ready()

    def set_theme(self, theme):
        """Either "light" or "dark"."""
        self.page.emulate_media(color_scheme=theme)
        name = f"JupyterLab {theme.capitalize()}"
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", name)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def wait_until_ready(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"() => {kernel}?.connectionStatus === 'connected'")
        self.page.evaluate(f"async () => {{ await {kernel}.info }}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


@dataclass
class Lab:
    """`outside` lists requests for anything but this server; they are refused."""

    root: Path
    url: str
    token: str
    browser: object
    outside: list = field(default_factory=list)
    _open: list = field(default_factory=list)

    def new_folder(self) -> Path:
        folder = self.root / f"folder-{secrets.token_hex(4)}"
        folder.mkdir()
        return folder

    def new_course(self) -> Path:
        """A student's copy of every lesson, as `ddplab start` makes it."""
        folder = self.new_folder()
        copy_lessons(lessons_folder(), folder)
        welcome.update_map(folder)
        return folder

    def open_lesson(self, lesson, course=None) -> Notebook:
        return self.open((course or self.new_course()) / lesson / f"{lesson}.ipynb")

    def new_notebook(self, sources, folder=None) -> Path:
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        path = (folder or self.new_folder()) / "notebook.ipynb"
        nbformat.write(notebook, path)
        return path

    def open(self, path, theme="light") -> Notebook:
        """Open a notebook that lies under `root`, in a tab and a workspace of its own."""
        context = self.browser.new_context(
            viewport={"width": 1280, "height": 1100}, color_scheme=theme
        )
        context.set_default_timeout(PATIENCE * 1000)
        context.route(lambda url: not url.startswith((self.url, "blob:", "data:")), self._refuse)
        notebook = Notebook(context.new_page(), path)
        self._open.append(notebook)
        place = f"workspaces/{secrets.token_hex(4)}/tree/{path.relative_to(self.root).as_posix()}"
        notebook.page.goto(f"{self.url}lab/{place}?token={self.token}")
        notebook.wait_until_ready()
        return notebook

    def close_notebooks(self):
        """Close the tabs and end their kernels."""
        while self._open:
            context = self._open.pop().page.context
            for page in context.pages:
                page.close()
            headers = {"Authorization": f"token {self.token}"}
            for session in context.request.get(f"{self.url}api/sessions", headers=headers).json():
                context.request.delete(f"{self.url}api/sessions/{session['id']}", headers=headers)
            context.close()

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()


@contextmanager
def serving(home: Path, browser, plain=False):
    """With `plain`, it is JupyterLab as an instructor or JupyterHub starts it."""
    root, runtime, settings = home / "root", home / "runtime", home / "settings"
    root.mkdir()
    for plugin, values in SETTINGS.items():
        file = settings / f"{plugin.replace(':', '/')}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    token = secrets.token_hex(16)
    server_settings = {
        "ServerApp": {"port": 0},
        "LabApp": {"expose_app_in_browser": True, "extension_manager": "readonly"},
    }
    (home / "jupyter_config.json").write_text(json.dumps(server_settings))
    environment = os.environ | {
        "JUPYTER_CONFIG_PATH": str(home),
        "JUPYTER_TOKEN": token,
        "JUPYTER_RUNTIME_DIR": str(runtime),
        "JUPYTERLAB_SETTINGS_DIR": str(settings),
        "JUPYTERLAB_WORKSPACES_DIR": str(home / "workspaces"),
    }
    stock = ["jupyter", "lab", "--allow-root", "--ip=127.0.0.1", f"--ServerApp.root_dir={root}"]
    log = home / "server.log"
    with log.open("wb") as file:
        server = subprocess.Popen(
            [*(stock if plain else ["ddplab", "start", root]), "--no-browser"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    try:
        yield Lab(root, _address(server, runtime, log), token, browser)
    finally:
        server.terminate()  # on which it ends its kernels
        try:
            server.wait(PATIENCE)
        finally:
            server.kill()


def _address(server, runtime, log):
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        # The server may log that it is running before it has written this file whole.
        with suppress(FileNotFoundError, json.JSONDecodeError):
            port = json.loads((runtime / f"jpserver-{server.pid}.json").read_text())["port"]
            return f"http://127.0.0.1:{port}/"
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab didn't start:\n{log.read_text()}")
