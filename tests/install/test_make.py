import os
import shutil
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.masters.lessons import REPOSITORY


def test_an_old_python_is_refused_before_anything_is_made(tmp_path):
    checkout = tmp_path / "my checkout"
    checkout.mkdir()
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY / name, checkout)
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.version_info = (3, 10, 14)\n")

    done = subprocess.run(
        ["make", "lab", f"PYTHON={sys.executable}"],
        cwd=checkout,
        # Or the options of the `make test` that runs us would apply here too.
        env=os.environ | {"PYTHONPATH": str(tmp_path), "MAKEFLAGS": ""},
        capture_output=True,
        text=True,
    )

    assert done.returncode != 0
    assert "needs Python 3.11 or newer" in done.stderr
    assert not (checkout / ".venv").exists()


def test_no_pin_refuses_a_python_that_we_accept():
    """Debian 12 has 3.11.2, and some packages need a later patch release."""
    lines = (REPOSITORY / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    installed = {canonicalize_name(each.name): each for each in metadata.distributions()}
    pythons = [f"3.{minor}.{patch}" for minor in (11, 12, 13, 14) for patch in range(15)]
    refusals = [
        (str(pin), python)
        for pin in pins
        if (found := installed.get(canonicalize_name(pin.name))) and found.version in pin.specifier
        for accepted in [SpecifierSet(found.metadata.get("Requires-Python") or "")]
        for python in pythons
        if (not pin.marker or pin.marker.evaluate({"python_full_version": python}))
        and python not in accepted
    ]
    assert len(pins) > 100
    assert refusals == []
