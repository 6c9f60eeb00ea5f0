"""What every test needs: this environment's commands, and none of the user's Jupyter settings."""

import cloudpickle
import pytest

from ddplab.course import activate, lessons_folder
from ddplab.course.copying import copy_lessons
from ddplab.course.outline import lesson_names
from tests.kernels import kernel_in


@pytest.fixture(scope="session", autouse=True)
def own_jupyter(tmp_path_factory):
    # An instructor's ~/.jupyter/nbgrader_config.py may name a real class's gradebook or exchange.
    home = tmp_path_factory.mktemp("jupyter")
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
            patch.setenv(variable, str(home / variable.lower()))
        activate()
        yield


@pytest.fixture(scope="module", autouse=True)
def functions_travel_by_value(request):
    """As a notebook's do. Otherwise each rank would import the test's file, and pytest with it."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture(scope="session")
def course(tmp_path_factory):
    """A student's copy of the lessons."""
    folder = tmp_path_factory.mktemp("student")
    copy_lessons(lessons_folder(), folder)
    return folder


@pytest.fixture(scope="session")
def kernel(course, pytestconfig):
    """A student's kernel in the first lesson. It is shared, since it takes seconds to warm."""
    with kernel_in(course / lesson_names(course)[0]) as kernel:
        reply = kernel.run(
            "import ddplab, os, sys, threading\n"
            f"sys.path.append({str(pytestconfig.rootpath)!r})\n"
            "import torch, torch.distributed as dist\n"
            "from ddplab import *\nfrom ddpgrade import *\n"
            "from tests.masters.lessons import answers_module\n"
            "_answers = answers_module('01_process_groups')\n"
            "mean_by_objects, mean_of_means = _answers.mean_by_objects, _answers.mean_of_means",
            watched=True,
        )
        assert reply.error == ""
        yield kernel
