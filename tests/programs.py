"""Running the programs in `cases/`, and programs that are meant to fail."""

import runpy
from pathlib import Path

import pytest

from ddplab import LaunchError, launch


def failure(fn, *args, **options):
    with pytest.raises(LaunchError) as caught:
        launch(fn, *args, **options)
    return caught.value


def run_case(name):
    case = runpy.run_path(str(Path(__file__).parent / "cases" / f"{name}.py"))
    return launch(case["main"], world_size=case.get("WORLD_SIZE", 2), nodes=case.get("NODES", 1))
