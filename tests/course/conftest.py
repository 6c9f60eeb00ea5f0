"""One student's course and one kernel in its first lesson, since a kernel takes seconds to warm."""

import pytest

from ddplab.course import lessons_folder
from ddplab.course.copying import copy_lessons
from tests.kernels import kernel_in
from tests.masters.lessons import LESSONS, REPOSITORY


@pytest.fixture(scope="package")
def course(tmp_path_factory):
    folder = tmp_path_factory.mktemp("student")
    copy_lessons(lessons_folder(), folder)
    return folder


@pytest.fixture(scope="package")
def kernel(course):
    with kernel_in(course / LESSONS[0]) as kernel:
        reply = kernel.run(
            f"import ddplab, os, sys, threading\nsys.path.append({str(REPOSITORY)!r})\n"
            "import torch, torch.distributed as dist\n"
            "from ddplab import *\nfrom ddpgrade import *\n"
            "from tests.masters.lessons import answers_module\n"
            "_answers = answers_module('01_process_groups')\n"
            "mean_by_objects, mean_of_means = _answers.mean_by_objects, _answers.mean_of_means",
            watched=True,
        )
        assert reply.error == ""
        yield kernel
