"""The installed packages, and whether Jupyter finds this environment's kernel and extensions."""

import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ddplab import colab_packages, torch_versions
from ddplab.checkup.remark import Remark

_SHOWN = ("ddplab", "torch", "jupyterlab", "nbgrader")
_SHOWN_ON_COLAB = ("ddplab", "torch", "ipython")
# Each JupyterLab extension, the package that brings it, and what it is for.
_LAB_EXTENSIONS = {
    "@jupyter/nbgrader": ("nbgrader", "Validate, Formgrader and Assignment List"),
    "@jupyter-widgets/jupyterlab-manager": ("jupyterlab_widgets", "practice questions"),
    "anywidget": ("anywidget", "practice questions"),
}
_SERVER_EXTENSIONS = ("formgrader", "assignment_list", "validate_assignment")


def versions() -> Iterator[Remark]:
    on_colab = colab_packages.on_colab()
    names = _SHOWN_ON_COLAB if on_colab else _SHOWN
    shown = ", ".join(f"{name} {_version(name) or 'missing'}" for name in names)
    unmet = list(_unmet_on_colab() if on_colab else _unmet())
    summary = f"Python {platform.python_version()} on {platform.system()}, {shown}"
    yield Remark("note" if unmet else "ok", "Versions", summary)
    yield from unmet
    if note := torch_versions.note(_version("torch")):
        yield Remark("note", "Versions", note)


def _unmet() -> Iterator[Remark]:
    for needed in colab_packages.requirements():
        found = _version(needed.name)
        if found is None or not needed.specifier.contains(found, prereleases=True):
            text = f"ddplab needs {needed}, and {found or 'none'} is installed."
            yield Remark("problem", "Versions", text, f'Run `pip install "{needed}"`.')


def _unmet_on_colab() -> Iterator[Remark]:
    """Lessons run on Colab's older packages, and replacing those would break its runtime."""
    if reason := torch_versions.refusal(_version("torch")):
        yield Remark("problem", "Versions", reason, "Or choose a newer runtime.")
    for needed in colab_packages.missing():
        text = f"ddplab needs {needed}, and none is installed."
        yield Remark("problem", "Versions", text, "Run the set-up cell.")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def kernel() -> Iterator[Remark]:
    if colab_packages.on_colab():
        return
    from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel

    try:
        spec = KernelSpecManager().get_kernel_spec("python3")
    except NoSuchKernel:
        remedy = "Run `python -m ipykernel install --sys-prefix`."
        yield Remark("problem", "Kernel", "Jupyter has no kernel named python3.", remedy)
        return
    python = spec.argv[0]
    # Jupyter runs its own interpreter for these names. A link would lead out of the environment.
    bare = python in ("python", "python3", f"python3.{sys.version_info.minor}")
    if bare or os.path.dirname(python) == os.path.dirname(sys.executable):
        yield Remark("ok", "Kernel", "python3 runs in this environment")
    else:
        yield Remark(
            "caution",
            "Kernel",
            f"Jupyter's python3 kernel runs {python}, which may not have ddplab.",
            "Open the course with `ddplab start`, which puts this environment's kernel first, "
            f"or remove {spec.resource_dir}.",
        )


def extensions() -> Iterator[Remark]:
    if colab_packages.on_colab():  # which has no JupyterLab
        return
    remarks = [*_lab_extensions(), *_server_extensions()]
    yield from remarks or [Remark("ok", "Extensions", "nbgrader's and the widgets' are enabled")]


def _lab_extensions() -> Iterator[Remark]:
    from jupyter_core.paths import jupyter_path
    from jupyterlab_server.config import get_static_page_config

    disabled = get_static_page_config(level="all").get("disabledExtensions", {})
    for name, (package, purpose) in _LAB_EXTENSIONS.items():
        if not any(Path(folder, name).is_dir() for folder in jupyter_path("labextensions")):
            state, remedy = "missing", f"pip install --force-reinstall --no-deps {package}"
        elif name in disabled and (isinstance(disabled, list) or disabled[name]):
            state, remedy = "disabled", f"jupyter labextension enable {name}"
        else:
            continue
        text = f"JupyterLab's {name}, for {purpose}, is {state}."
        yield Remark("caution", "Extensions", text, f"Run `{remedy}`, and restart JupyterLab.")


def _server_extensions() -> Iterator[Remark]:
    from jupyter_core.paths import jupyter_config_path
    from jupyter_server.extension.config import ExtensionConfigManager

    settings = ExtensionConfigManager(read_config_path=jupyter_config_path())
    enabled = settings.get_jpserver_extensions()
    for name in (f"nbgrader.server_extensions.{part}" for part in _SERVER_EXTENSIONS):
        if not enabled.get(name):
            remedy = f"Run `jupyter server extension enable --user {name}`, and restart JupyterLab."
            yield Remark("caution", "Extensions", f"The server's {name} is off.", remedy)
