"""A machine with no browser skips these tests and says why, and CI refuses to."""

import os
import subprocess
import sys

import pytest

from tests.masters.lessons import REPOSITORY


@pytest.mark.parametrize(("no_skips", "outcome"), [("", "1 skipped"), ("1", "1 error")])
@pytest.mark.slow
def test_the_missing_browser_is_named(no_skips, outcome, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-rs", "tests/browser/test_lesson.py", "-k", "master"],
        cwd=REPOSITORY,
        env=os.environ | {"PATH": str(tmp_path), "DDPLAB_NO_SKIPS": no_skips, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert outcome in done.stdout
    assert "need one of chromium, chromium-browser, google-chrome on PATH" in done.stdout
