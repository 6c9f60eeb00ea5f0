"""The first command: what `make lab` and `make install` refuse, and which torch they take."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.install.torch_index import PINNED, torch_index, wheel
from tests.masters.lessons import REPOSITORY

MAC = "import platform\nplatform.system = lambda: 'Darwin'\nplatform.machine = lambda: {!r}\n"
MAC += "platform.mac_ver = lambda: ({!r}, ('', '', ''), '')\n"
# A project that needs only torch, with a build backend that hands over a finished wheel.
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import pathlib
def build_editable(folder, *_, **__):
    pathlib.Path(folder, {0!r}).write_bytes({1!r})
    return {0!r}
"""


class Machine:
    """A checkout, on a machine whose Python and programs can be disguised."""

    def __init__(self, folder):
        self.folder, self.checkout = folder, folder / "my checkout"
        (self.checkout / "tools").mkdir(parents=True)
        for name in ("Makefile", "constraints.txt", "tools/install.py"):
            shutil.copy(REPOSITORY / name, self.checkout / name)
        (self.checkout / "pyproject.toml").write_text(PYPROJECT)
        (self.checkout / "backend.py").write_text(BACKEND.format(*wheel("course", "1", "torch")))
        self.has_program("nvidia-smi", "No devices were found")
        self.pip_offers("torch", PINNED)

    def python_starts_with(self, code):
        (self.folder / "sitecustomize.py").write_text(code)

    def has_program(self, name, saying):
        (self.folder / name).write_text(f"#!/bin/sh\necho '{saying}'\n")
        (self.folder / name).chmod(0o755)

    def pip_offers(self, name, version):
        name, content = wheel(name, version)
        (self.folder / name).write_bytes(content)

    def make(self, *arguments, **variables):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("TORCH_", "PIP_", "UV_"))}
        env |= {
            "PYTHONPATH": str(self.folder),
            "PATH": f"{self.folder}{os.pathsep}{os.environ['PATH']}",
            "MAKEFLAGS": "",  # or the options of the `make test` that runs us would apply here too
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.folder),
            "UV_NO_CACHE": "1",
        }
        command = ["make", *arguments, f"PYTHON={sys.executable}"]
        return subprocess.run(
            command, cwd=self.checkout, env=env | variables, capture_output=True, text=True
        )

    def torch(self):
        (found,) = self.checkout.glob(".venv/lib/*/site-packages/torch-*.dist-info")
        return found.stem.removeprefix("torch-")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture(scope="module")
def uv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uv")
    pins = ["--constraint", REPOSITORY / "constraints.txt"]
    subprocess.run([sys.executable, "-m", "pip", "download", *pins, "-d", folder, "uv"], check=True)
    return next(folder.glob("uv-*.whl"))


@pytest.mark.parametrize(
    ("disguise", "translated", "words"),
    [
        ("import sys\nsys.version_info = (3, 10, 14)", "0", "needs Python 3.11 or newer"),
        (MAC.format("x86_64", "15.1"), "0", "a Mac with an Intel processor"),
        (MAC.format("x86_64", "15.1"), "1", "Install a Python for arm64"),
        (MAC.format("arm64", "11.7"), "0", "needs macOS 12 or newer"),
        ("import os\nos.environ['TORCH_BUILD'] = 'gpu'", "0", "TORCH_BUILD must be"),
    ],
    ids=["old Python", "Intel Mac", "Rosetta", "old macOS", "bad setting"],
)
def test_what_pip_would_fail_on_is_refused_before_anything_is_made(
    machine, disguise, translated, words
):
    machine.python_starts_with(disguise)
    machine.has_program("sysctl", translated)
    done = machine.make("lab")
    assert done.returncode != 0
    assert words in done.stderr
    assert not (machine.checkout / ".venv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("behaviour", ["serves", "refuses", "silent"])
def test_linux_without_a_gpu_gets_the_cpu_build_if_its_index_answers(machine, uv, behaviour):
    shutil.copy(uv, machine.folder)
    with torch_index(machine.folder, behaviour) as (variables, asked):
        done = machine.make("install", **variables)
    assert done.returncode == 0, done.stderr
    if behaviour == "serves":
        assert machine.torch() == f"{PINNED}+cpu"
        assert "/whl/cpu/torch/" in asked
    else:
        assert machine.torch() == PINNED
        assert "can't be reached" in done.stdout
        assert len(asked) == 1  # with no second try


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["GPU", "asked", "macOS 14", "macOS 13"])
def test_other_machines_get_pips_own_choice(machine, reason):
    machine.pip_offers("torch", "2.11.0")
    if reason == "GPU":
        machine.has_program("nvidia-smi", "GPU 0: NVIDIA T4 (UUID: GPU-1)")
    elif reason.startswith("macOS"):
        disguise = MAC.format("arm64", reason[-2:] + ".6")
        machine.python_starts_with(
            f"import sys\nif 'install.py' in sys.argv[0]: exec({disguise!r})"
        )
    with torch_index(machine.folder, "serves") as (variables, asked):
        done = machine.make("install", *["TORCH_BUILD=default"] * (reason == "asked"), **variables)
    assert done.returncode == 0, done.stderr
    assert machine.torch() == ("2.11.0" if reason == "macOS 13" else PINNED)
    assert asked == []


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
