"""An environment with Colab's versions, a kernel in it, and a notebook as Colab saves it."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager

from tests.kernels import kernel_in
from tests.masters.lessons import REPOSITORY

PINS = Path(__file__).with_name("runtime.txt")


def set_up_cell(folder="/content", lesson=1):
    """The manual's cell, for a wheel in this folder."""
    page = (REPOSITORY / "docs" / "colab.md").read_text()
    (cell,) = re.findall(r"(?ms)^```python\n(.*?)\n```", page)
    return cell.replace("/content", str(folder)).replace("set_up(1)", f"set_up({lesson})")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def create(folder):
    """Make the environment and return its Python. Its torch is a link to ours."""
    run(sys.executable, "-m", "venv", folder)
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-compile", "--requirement", PINS)
    (packages,) = folder.glob("lib/python*/site-packages")
    ours = Path(metadata.distribution("torch").locate_file(""))
    for path in [*ours.glob("torch-*-info"), ours / "torch", ours / "torchgen", ours / "functorch"]:
        (packages / path.name).symlink_to(path)
    return python


def versions(python):
    listed = json.loads(run(python, "-m", "pip", "list", "--format=json"))
    return {each["name"].lower(): each["version"] for each in listed}


def colab_kernel(python, folder, *options):
    spec = folder.parent / "kernels" / "colab" / "kernel.json"
    spec.parent.mkdir(parents=True, exist_ok=True)
    argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}", *options]
    spec.write_text(json.dumps({"argv": argv, "display_name": "Colab", "language": "python"}))
    specs = KernelSpecManager(kernel_dirs=[str(spec.parents[1])])
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"COLAB_RELEASE_TAG": "test", "PATH": f"{python.parent}{os.pathsep}{os.defpath}"}
    return kernel_in(folder, env=env, kernel_name="colab", kernel_spec_manager=specs)


def run_cell(kernel, cell):
    """Run a code cell as a person does, and keep its outputs."""
    reply = kernel.run(cell.source, watched=True)
    kinds = ("stream", "display_data", "execute_result", "error")
    shown = (message for message in reply.messages if message["msg_type"] in kinds)
    cell.outputs = [nbformat.v4.output_from_msg(message) for message in shown]
    return reply


def save_as_colab(notebook, path, keep_metadata=True):
    """Format 4.0, with each id in its cell's metadata, and widget state that lacks `state`."""
    saved = json.loads(json.dumps(notebook))
    for cell in saved["cells"]:
        cell["metadata"] = (cell["metadata"] if keep_metadata else {}) | {"id": cell.pop("id")}
        cell["source"] = cell["source"].splitlines(keepends=True)
        if cell.get("outputs"):
            cell["metadata"] |= {"outputId": "0d5e", "colab": {"base_uri": "https://localhost/"}}
    widget = {"model_module": "anywidget", "model_name": "AnyModel", "state": {}}
    saved["nbformat_minor"] = 0
    saved["metadata"] = {
        "colab": {"provenance": []},
        "kernelspec": {"name": "python3", "display_name": "Python 3"},
        "widgets": {"application/vnd.jupyter.widget-state+json": {"7be1": widget}},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(saved, indent=2))
