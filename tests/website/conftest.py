"""Built sites, and a browser that may ask for nothing outside them."""

import os
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.browser.chromium import chromium
from tests.browser.lab import PATIENCE
from tests.masters.lessons import REPOSITORY
from tests.website.small_course import write_course
from tools.website.build import build

PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The whole site. DDPLAB_SITE names one that is built already, as before publishing it."""
    if built := os.environ.get("DDPLAB_SITE"):
        return Path(built).resolve()
    folder = tmp_path_factory.mktemp("whole") / "site"
    command = [sys.executable, REPOSITORY / "tools" / "build_site.py", "--to", folder]
    subprocess.run(command, check=True)
    return folder


@pytest.fixture(scope="session")
def small_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    build(write_course(folder / "course"), folder / "site", [], folder / "cache")
    return folder / "site"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """The site's address. It is below the server's top, as on GitHub Pages."""
    handler = partial(QuietHandler, directory=folder.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{folder.name}/"
        server.shutdown()


@pytest.fixture
def visit(browser):
    """Opens a page of a site. A request for anything else is refused, and fails the test.

    So do a missing file and a script's error. They are listed in `visit.faults`.
    """
    faults = []

    def open_page(folder, path, phone=False, from_disk=False, **options):
        base = f"{folder.as_uri()}/" if from_disk else stack.enter_context(serving(folder))
        context = browser.new_context(base_url=base, **(PHONE if phone else {}), **options)
        stack.callback(context.close)
        context.set_default_timeout(PATIENCE * 1000)

        def refuse(route):
            faults.append(f"asked for {route.request.url}")
            route.abort()

        context.route(lambda url: not url.startswith(base), refuse)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("response", lambda got: got.status < 400 or faults.append(f"no {got.url}"))
        page.goto(base + path)
        return page

    open_page.faults = faults
    with ExitStack() as stack:
        yield open_page
    assert faults == []
