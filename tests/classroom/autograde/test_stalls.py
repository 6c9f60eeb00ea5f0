"""A rank that the machine stops or kills costs no points, and an endless loop does."""

import contextlib
import signal
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from ddpgrade.classroom.autograde import stalls
from ddpgrade.classroom.autograde.stalls import Doubt, StallWatch, Turns
from tests.classroom.autograde.real_check import MASTER, RIGHT, mean_after
from tests.classroom.mishaps import add, edit, results
from tests.classroom.tiny_course import LESSON, ddpgrade, hand_in, ready_course

# Rank 1 of the visible test, or the kernel, shows itself by its name and gives us a moment.
SHOW = "with open('/proc/self/comm', 'w') as name: name.write('victim')"
WAIT = "__import__('time').sleep(1)"
EXPOSED = mean_after("if dist.get_world_size() == 2 and dist.get_rank():", f"  {SHOW}", f"  {WAIT}")


@contextlib.contextmanager
def signalling(number, times):
    """Send a signal to the first `times` victims among this process's own descendants."""
    hit, done = set(), threading.Event()

    def hunt():
        while not done.wait(0.05) and len(hit) < times:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if process not in hit and process.name() == "victim":
                        process.send_signal(number)
                        hit.add(process)

    (thread := threading.Thread(target=hunt)).start()
    try:
        yield hit
    finally:
        done.set()
        thread.join()


@pytest.fixture
def course(tmp_path):
    return ready_course(tmp_path / "course", MASTER.replace("(2,))", "(2,), timeout=6)"))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_held_up_rank_is_tried_again_and_never_scored_or_cached(course, number):
    hand_in(course, "ada", RIGHT | {"global_mean": EXPOSED})
    with signalling(number, times=2) as hit:
        assert ddpgrade(course, "grade", LESSON).exit_code == 1
    result = results(course)["ada"]
    assert (len(hit), result.status, result.score) == (2, "not graded", None)
    assert "also when it was tried alone" in result.reason

    with signalling(number, times=1) as hit:
        assert ddpgrade(course, "grade", LESSON).exit_code == 0
    result = results(course)["ada"]
    assert (len(hit), result.score) == (1, 7)
    assert list(result.notes) == ["the test global_mean_visible passed on a second try, alone"]


@pytest.mark.slow
def test_a_kernel_that_is_killed_once_costs_nothing(course):
    answer = f"{SHOW}\n{WAIT}\nq_fruit = 'QUINCE'.lower()"
    hand_in(course, "ada", RIGHT | {"q_fruit": answer})
    with signalling(signal.SIGKILL, times=1) as hit:
        ddpgrade(course, "grade", LESSON)
    assert (len(hit), results(course)["ada"].score) == (1, 7)


@pytest.mark.slow
def test_endless_loops_and_a_kernel_that_kills_itself_are_the_students(course):
    for name, body in {"spins": "pass", "sleeps": WAIT}.items():
        loop = mean_after(f"while dist.get_world_size() == 2: {body}")
        hand_in(course, name, RIGHT | {"global_mean": loop})
    restart = add("import os\nos.kill(os.getpid(), 9)", "global_mean")
    edit(hand_in(course, "restarts", RIGHT | {"q_fruit": "q_fruit = 'pear'"}), restart)
    done = ddpgrade(course, "grade", LESSON)
    assert done.exit_code == 0, done.output
    found = {name: (r.score, r.exercises[0].kind) for name, r in results(course).items()}
    assert found == {"spins": (6, "timeout"), "sleeps": (6, "timeout"), "restarts": (3, "passed")}


@pytest.mark.parametrize(
    ("state", "share", "between_looks", "doubt"),
    [
        (psutil.STATUS_RUNNING, 0.9, 0.25, Doubt.NONE),
        (psutil.STATUS_SLEEPING, 0, 0.25, Doubt.NONE),
        (psutil.STATUS_RUNNING, 0.1, 0.25, Doubt.STALLED),
        (psutil.STATUS_STOPPED, 0, 0.25, Doubt.STALLED),
        (psutil.STATUS_DISK_SLEEP, 0, 0.25, Doubt.STALLED),
        (psutil.STATUS_SLEEPING, 0, 15, Doubt.STALLED),
    ],
    ids=["loop", "wait", "starved", "stopped", "swapping", "machine paused"],
)
def test_a_timeout_is_judged_by_what_the_process_got(
    monkeypatch, state, share, between_looks, doubt
):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(stalls, "time", clock)
    process = SimpleNamespace(
        pid=1,
        oneshot=contextlib.nullcontext,
        status=lambda: state,
        cpu_times=lambda: (share * clock.now, 0, 0, 0),
    )
    watch = StallWatch()
    while clock.now < 15:
        clock.now += between_looks
        watch.look([process])
    assert watch.doubt(timed_out=True) is doubt


def test_nobody_runs_beside_a_second_try():
    turns, inside, seen = Turns(), [], []

    def work(number):
        alone = number % 4 == 0
        with turns.alone() if alone else turns.together():
            inside.append(number)
            time.sleep(0.005)
            if alone:
                seen.append(list(inside))
            inside.remove(number)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(1, 25)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == [[number] for number in range(4, 25, 4)]
