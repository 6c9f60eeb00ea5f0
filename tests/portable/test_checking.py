"""The checks whose verdicts could depend on the system."""

import sys

import pytest

from ddpgrade import CheckFailed, check
from tests.masters.lessons import listed_answers


def first(lesson, exercise, is_right):
    return next(
        answer
        for answer in listed_answers(lesson)
        if answer.exercise == exercise and (answer.verdict is None) == is_right
    )


def test_a_group_with_no_backend_named_passes():
    def init_group():
        import torch.distributed as dist

        dist.init_process_group()

    check("init_group", init_group, world_sizes=(2,))


@pytest.mark.slow
def test_a_wrong_answer_gets_its_verdict():
    answer = first("01_process_groups", "global_mean", is_right=False)
    with pytest.raises(CheckFailed) as caught:
        check(answer.exercise, answer.code)
    assert answer.verdict in str(caught.value)


@pytest.mark.slow
def test_a_kill_while_writing_is_checked_or_names_wsl():
    answer = first("07_checkpoints", "save_atomically", is_right=True)
    if sys.platform == "win32":
        with pytest.raises(CheckFailed, match="WSL") as caught:
            check(answer.exercise, answer.code)
        assert caught.value.kind == "unusable"
    else:
        check(answer.exercise, answer.code, world_sizes=(2,))


@pytest.mark.slow
def test_the_capstone_survives_a_kill_under_torchrun():
    answer = first("12_capstone", "main_torchrun", is_right=True)
    check(answer.exercise, answer.code, world_sizes=(2,))
