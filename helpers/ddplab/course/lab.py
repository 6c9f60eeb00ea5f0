"""JupyterLab for a student: opening it on their folder, and telling what is open in it."""

import contextlib
import os
from pathlib import Path
from typing import Any

import psutil

from ddplab.course import activate

_INSTRUCTORS_PANELS = ("formgrader", "course-list", "create-assignment")
_EXCHANGE_PANELS = ("assignment-list", "menu")


def was_opened(folder: Path) -> bool:
    """Whether JupyterLab has opened a notebook here, which leaves a checkpoint."""
    return any(any(folder.glob(f"{depth}.ipynb_checkpoints")) for depth in ("", "*/"))


def has_kernel(place: Path) -> bool:
    """Whether a kernel is running for this notebook, or for one in this folder."""
    place = place.resolve()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any("ipykernel_launcher" in word for word in process.cmdline()):
                # Jupyter's server names the notebook, and other front ends start in its folder.
                started_for = process.environ().get("JPY_SESSION_NAME", "")
                if Path(process.cwd(), started_for).resolve().is_relative_to(place):
                    return True
    return False


def open_lab(folder: Path, notebook: Path | None, port: int | None, browser: bool) -> None:
    """Serve `folder` on loopback until Ctrl-C, showing `notebook` or else the last open tabs."""
    activate()
    os.chdir(folder)

    arguments = ["--ip=127.0.0.1", f"--ServerApp.root_dir={Path.cwd()}"]
    if notebook:
        arguments.append(f"--LabApp.default_url=/lab/tree/{notebook.as_posix()}")
    if port:
        arguments.append(f"--port={port}")
    if not browser:
        arguments.append("--no-browser")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        arguments.append("--allow-root")  # The only user in many containers.

    hidden = _INSTRUCTORS_PANELS + (() if _has_exchange() else _EXCHANGE_PANELS)

    def hide_panels(handler: object, page: dict[str, Any]) -> dict[str, Any]:
        plugins = [f"@jupyter/nbgrader:{panel}" for panel in hidden]
        return page | {"disabledExtensions": [*page.get("disabledExtensions", []), *plugins]}

    # Started without a terminal, Jupyter would choose a login shell, which resets PATH.
    terminal = {"shell_command": [os.environ.get("SHELL") or "sh"]} if os.name == "posix" else {}

    from jupyterlab.labapp import LabApp

    LabApp.initialize_server(
        arguments, tornado_settings={"page_config_hook": hide_panels}, terminado_settings=terminal
    ).start()


def _has_exchange() -> bool:
    """Whether nbgrader's settings for this folder name an exchange, or its default exists."""
    from nbgrader.apps import NbGrader
    from nbgrader.exchange.default import Exchange

    app = NbGrader()
    app.load_config_file()
    named = "root" in app.config.Exchange or "list" in app.config.ExchangeFactory
    return named or os.path.isdir(Exchange.root.default())
