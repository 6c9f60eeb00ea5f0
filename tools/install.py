"""Make .venv and install ddplab into it, with the build of PyTorch that suits this machine.

Run it with any Python: `python3 tools/install.py [EXTRA ...]`. It needs only the standard library.
TORCH_INDEX names an index to take torch from, and TORCH_BUILD=default takes pip's own choice.
"""

from __future__ import annotations  # so that an old Python gets as far as the message for it

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / "python"
CONSTRAINTS = VENV / "constraints.txt"
# Later releases have wheels only for macOS 14 and newer.
LAST_TORCH_FOR_OLD_MACOS = "2.11.0"
# For the first look at the index only. The download keeps uv's own patience.
IMPATIENT = {"UV_HTTP_RETRIES": "0", "UV_HTTP_CONNECT_TIMEOUT": "5", "UV_HTTP_TIMEOUT": "5"}


def output_of(*command: str) -> str:
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def macos_is_older_than(release: int) -> bool:
    return platform.system() == "Darwin" and int(platform.mac_ver()[0].split(".")[0]) < release


def refusal() -> str | None:
    """Why pip would fail here, if it would."""
    another = "Then name it, as in: make lab PYTHON=python3.12"
    if platform.system() == "Darwin" and platform.machine() != "arm64":
        if output_of("sysctl", "-n", "sysctl.proc_translated") == "1":
            return (
                f"This Mac has Apple silicon, but {sys.executable} runs as an Intel program, and "
                f"PyTorch is no longer built for those.\nInstall a Python for arm64. {another}"
            )
        return (
            "ddplab can't be installed on a Mac with an Intel processor: PyTorch's last release "
            "for those, 2.2.2, is too old.\n"
            "Use the dev container or Colab. docs/install.md tells how."
        )
    if macos_is_older_than(12):
        return (
            "ddplab needs macOS 12 or newer, since some of its libraries aren't built for older "
            "ones.\nUpdate macOS, or use Colab. docs/install.md tells how."
        )
    if sys.version_info < (3, 11):  # noqa: UP036
        found = ".".join(map(str, sys.version_info[:3]))
        return (
            f"ddplab needs Python 3.11 or newer, but {sys.executable} is {found}.\n"
            f"Install a newer one. {another}"
        )
    if os.environ.get("TORCH_BUILD", "") not in ("", "auto", "default"):
        return f"TORCH_BUILD must be auto or default, not {os.environ['TORCH_BUILD']!r}."
    return None


def constraints() -> str:
    """The tested versions, with a torch that this machine can have."""
    pins = (ROOT / "constraints.txt").read_text(encoding="utf-8")
    if macos_is_older_than(14):
        return re.sub(r"(?m)^torch==.*$", f"torch=={LAST_TORCH_FOR_OLD_MACOS}", pins)
    return pins


def wants_cpu_build() -> bool:
    """Only on Linux is pip's own choice a CUDA build."""
    if platform.system() != "Linux" or os.environ.get("TORCH_BUILD") == "default":
        return False
    return not output_of("nvidia-smi", "-L").startswith("GPU")


def pip_install(*arguments: str) -> None:
    # Relative, since pip and uv would split a path at its spaces.
    options = ["--disable-pip-version-check", "--constraint", str(CONSTRAINTS.relative_to(ROOT))]
    subprocess.run([str(PYTHON), "-m", "pip", "install", *options, *arguments], check=True)


def install_cpu_build() -> None:
    """uv knows where PyTorch keeps its CPU builds. If they are out of reach, pip's choice stays."""
    pip_install("--quiet", "uv")
    command = [str(PYTHON), "-m", "uv", "pip", "install", "--python", str(PYTHON), "--no-deps"]
    command += ["--torch-backend", "cpu", *re.findall(r"(?m)^torch==\S+", constraints())]
    look = subprocess.run([*command, "--dry-run"], env=os.environ | IMPATIENT, capture_output=True)
    if look.returncode:
        print(
            "PyTorch's index of CPU builds can't be reached, so torch comes from pip's own index. "
            "That build works too, but may take several GB.",
            flush=True,
        )
    else:
        print("No NVIDIA GPU was found, so torch's small CPU build is installed.", flush=True)
        subprocess.run(command, check=True)


def main(extras: list[str]) -> None:
    if reason := refusal():
        sys.exit(reason)
    os.chdir(ROOT)
    if not any(SCRIPTS.glob("pip*")):  # pip comes last, so an attempt that failed is made again
        subprocess.run([sys.executable, "-m", "venv", str(VENV)], check=True)
    CONSTRAINTS.write_text(constraints(), encoding="utf-8")
    if index := os.environ.get("TORCH_INDEX"):
        pip_install("--no-deps", "--index-url", index, "torch")
    elif wants_cpu_build() and not any(VENV.glob("lib/*/site-packages/torch-*.dist-info")):
        install_cpu_build()
    pip_install("--editable", f".[{','.join(extras)}]" if extras else ".")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # the command has said why
