"""One browser and one JupyterLab for all the tests here."""

import pytest

from tests.browser.chromium import chromium
from tests.browser.lab import serving


@pytest.fixture(scope="package")
def shared_lab(tmp_path_factory):
    with chromium() as browser, serving(tmp_path_factory.mktemp("lab"), browser) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    """JupyterLab, offline. Notebooks that the test opens are closed after it."""
    shared_lab.outside.clear()
    yield shared_lab
    shared_lab.close_notebooks()
    assert shared_lab.outside == [], "the page asked for something from outside"
