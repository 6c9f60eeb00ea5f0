"""The packages that a lesson needs on Colab, whose runtime breaks if its own are replaced."""

import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ddplab.course import StartError

# They serve and grade notebooks. No lesson imports them, and they need another Jupyter.
_NOT_FOR_LESSONS = {"jupyterlab", "jupyterlab-server", "jupyter-server", "nbgrader"}


def on_colab() -> bool:
    return "COLAB_RELEASE_TAG" in os.environ


def requirements() -> list[Requirement]:
    """What a plain install of ddplab brings."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        listed = map(Requirement, metadata.requires("ddplab") or [])
        return [each for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]
    return []


def missing() -> list[Requirement]:
    """What a lesson needs and isn't there in any version."""
    settled = {*_installed(), *_NOT_FOR_LESSONS}
    return [each for each in requirements() if canonicalize_name(each.name) not in settled]


def install(wanted: list[Requirement]) -> list[str]:
    """Install these with every installed package held at its version, and return their names."""
    if not wanted:
        return []
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "installed.txt")
        pins.write_text("\n".join(map(str, _installed().values())), encoding="utf-8")
        pip = [sys.executable, "-m", "pip", "install", "--constraint", str(pins)]
        done = subprocess.run(
            [*pip, *map(str, wanted)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    names = [each.name for each in wanted]
    if done.returncode:
        ending = "\n".join(done.stdout.strip().splitlines()[-15:])
        raise StartError(
            f"pip couldn't add {', '.join(names)} to the packages that are installed:\n{ending}"
        )
    importlib.invalidate_caches()
    return names


def _installed() -> dict[str, Requirement]:
    """A pin for each package. Of two with one name, the first on the path is the one in use."""
    pins: dict[str, Requirement] = {}
    for each in metadata.distributions():
        with contextlib.suppress(InvalidRequirement):  # some of Ubuntu's have no valid version
            pin = Requirement(f"{each.name}=={each.version}")
            pins.setdefault(canonicalize_name(pin.name), pin)
    return pins
