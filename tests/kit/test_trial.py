"""A trial's two ways to judge a script: a launch in which a rank is killed, and real torchrun."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from ddpgrade.kit import Trial, Wrong


def trial_of(answer):
    return Trial(answer, world_size=2, seed=0, timeout=60, deadline=time.monotonic() + 300)


def call(answer, *args):
    return answer(*args)


def test_only_sigkill_counts_as_being_killed():
    assert trial_of(lambda: os.kill(os.getpid(), signal.SIGKILL)).run_until_killed(call) is True
    assert trial_of(lambda: None).run_until_killed(call) is False
    with pytest.raises(Wrong, match="ends the process"):
        trial_of(lambda: os._exit(3)).run_until_killed(call)


def test_torchrun_restarts_the_answer_and_hands_back_its_results(tmp_path):
    def script(marker):
        dist.init_process_group("gloo")
        if dist.get_rank() == 1 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        value = torch.tensor(dist.get_rank() + 1.0)
        dist.all_reduce(value)
        dist.destroy_process_group()
        return value.item(), os.environ["RANK"]

    outcome = trial_of(script).torchrun(call, tmp_path / "killed", max_restarts=1)
    assert (outcome.results, outcome.restarts) == ([(3.0, "0"), (3.0, "1")], 1)


def test_an_error_under_torchrun_shows_the_students_line():
    def script():
        return {}["no such key"]

    with pytest.raises(Wrong, match="fails under torchrun") as failure:
        trial_of(script).torchrun(call)
    evidence = "\n".join(failure.value.evidence)
    assert "KeyError: 'no such key'" in evidence
    assert 'return {}["no such key"]' in evidence


def test_running_out_of_time_under_torchrun_is_not_called_a_failure_of_the_answer():
    trial = trial_of(lambda: time.sleep(300))
    trial.deadline = time.monotonic()
    with pytest.raises(Wrong, match="the check ran out of time under torchrun"):
        trial.torchrun(call)
