"""What every check does with an answer that misbehaves."""

import ctypes
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from ddpgrade import CheckFailed, check, check_answer, hint, ready
from ddplab import launch
from tests.masters.lessons import answers_module

answers = answers_module("01_process_groups")
mean_by_objects, mean_of_means = answers.mean_by_objects, answers.mean_of_means


def verdict(answer, **options):
    with pytest.raises(CheckFailed) as failure:
        check("global_mean", answer, **options)
    assert isinstance(failure.value, AssertionError)
    return str(failure.value)


def test_an_endless_loop_is_stopped_and_located():
    def endless(values):
        while True:
            values += 1

    text = verdict(endless, timeout=3)
    assert text.startswith("global_mean: it doesn't finish on 2 ranks.")
    assert "while True" in text or "values += 1" in text


def test_a_hang_a_crash_and_an_error_each_get_a_plain_message():
    assert "it would hang" in verdict(lambda values: dist.recv(values, 1 - dist.get_rank()))
    assert "it ends the process" in verdict(lambda values: ctypes.string_at(0))
    text = verdict(lambda values: values.no_such_method())
    assert "it raises an error" in text
    assert "no_such_method()" in text
    assert "ddpgrade" not in text


def test_a_placeholder_is_unwritten_whatever_it_says_and_pytorchs_own_is_an_error():
    def todo(values):
        raise NotImplementedError("TODO")

    assert "not written yet.\n  Replace `raise NotImplementedError('TODO')`" in verdict(todo)
    assert "it raises an error" in verdict(lambda values: torch.nn.Module()(values))


def test_an_answer_that_cannot_be_run_gets_a_plain_message():
    lock = threading.Lock()
    assert "`lock`" in verdict(lambda values: lock)
    assert "got float" in verdict(3.0)
    assert "takes 0 positional arguments" in verdict(lambda: 3.0)


def test_prints_are_shown_with_a_failure_only(capsys):
    def chatty(values, answer=mean_by_objects):
        print("debugging", len(values))
        return answer(values)

    assert "[rank 1] debugging" in verdict(lambda values: chatty(values, mean_of_means))
    assert check("global_mean", chatty) is None
    assert capsys.readouterr().out == "global_mean: passed on 2 and 3 ranks.\n"


def test_a_seed_fixes_the_verdict_and_the_callers_rng_is_untouched():
    state = torch.get_rng_state()
    assert verdict(mean_of_means, seed=5) == verdict(mean_of_means, seed=5)
    assert verdict(mean_of_means, seed=5) != verdict(mean_of_means, seed=6)
    assert torch.equal(state, torch.get_rng_state())


def test_a_check_of_nothing_is_refused():
    with pytest.raises(LookupError, match="Did you mean 'global_mean'"):
        check("globalmean", mean_by_objects)
    with pytest.raises(ValueError, match="nothing would be checked"):
        check("global_mean", mean_of_means, world_sizes=())


def test_hints_come_one_at_a_time_and_stop_at_the_last(capsys):
    shown = []
    for _ in range(4):
        hint("share_seed")
        shown.append(capsys.readouterr().out.count("Hint "))
    assert shown == [1, 2, 3, 3]


def test_a_finale_waits_for_what_does_not_pass(capsys):
    assert ready(global_mean=mean_by_objects)
    assert not ready(global_mean=mean_by_objects, best_rank=mean_of_means)
    assert capsys.readouterr().out.endswith("waiting for best_rank to pass.\n")


def test_a_finale_checks_again_only_what_has_changed(tmp_path):
    log = tmp_path / "calls"
    helpers = {"mean": mean_by_objects}

    def answer(values):
        log.touch()
        return helpers["mean"](values)

    check("global_mean", answer)
    log.unlink()
    assert ready(global_mean=answer)
    assert not log.exists()
    helpers["mean"] = mean_of_means
    assert not ready(global_mean=answer)
    assert log.exists()


class EqualsEverything(str):
    def __eq__(self, other):
        return True

    __hash__ = str.__hash__


@pytest.mark.parametrize(("answer", "key"), [(" B ", "b"), (4.0, 4), ((1, 2), [1, 2]), (0, 0)])
def test_a_right_literal_passes_however_it_is_written(answer, key, capsys):
    check_answer("q", answer, among=type(key), key=key)
    assert capsys.readouterr().out == "q: right.\n"


@pytest.mark.parametrize(
    ("answer", "options", "words"),
    [
        (None, {"among": int}, "not answered yet"),
        ("4", {"among": int}, "must be a whole number"),
        ("e", {"among": ("a", "b")}, "must be one of 'a', 'b'"),
        (True, {"key": 1}, "not the right answer"),
        (5, {"key": 987}, "not the right answer"),
        (EqualsEverything("x"), {"key": "987"}, "not the right answer"),
    ],
)
def test_a_wrong_literal_fails_without_showing_the_key(answer, options, words):
    with pytest.raises(CheckFailed, match=words) as failure:
        check_answer("q", answer, **options)
    assert "987" not in str(failure.value)


def test_ranks_find_the_checks_code_already_imported():
    check("global_mean", mean_by_objects)
    module = "ddpgrade.exercises.lesson01_process_groups.collectives"
    assert launch(lambda: module in sys.modules, world_size=1).results == [True]
