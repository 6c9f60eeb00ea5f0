"""The browser that the tests drive."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.lab import PATIENCE

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium():
    """Don't hold it for a session: its event loop stops other tests from running theirs."""
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        message = f"the browser tests need one of {', '.join(BROWSERS)} on PATH"
        (pytest.fail if os.environ.get("DDPLAB_NO_SKIPS") else pytest.skip)(message)
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()
