"""Real torchrun agents: what they listen on, what is shown, and that nothing is left of them."""

import atexit
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ddplab.launcher import forked
from ddplab.launcher.forked import ForkServer
from ddplab.torchrun import START_METHOD_VARIABLE, TorchrunError, TorchrunTimeout, torchrun
from ddplab.torchrun_function import call_under_torchrun
from tests.waiting import wait_until

# Rank 1 crashes on the first attempt; then every rank holds on until the test has looked.
CRASHES_ONCE = """
import os, pathlib, sys, time
import torch, torch.distributed as dist

folder = pathlib.Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
first = not (folder / "crashed").exists()
total = torch.ones(1)
dist.all_reduce(total)
print("node", os.environ["GROUP_RANK"], "counts", int(total))
print("a warning", file=sys.stderr)
dist.barrier()
if first:
    if rank == 1:
        (folder / "crashed").touch()
        os._exit(3)
    dist.barrier()
(folder / f"{os.getpid()}.pid").touch()
while not (folder / "seen").exists():
    time.sleep(0.05)
dist.destroy_process_group()
"""

NEVER_ENDS = """
import os, pathlib, signal, subprocess, sys, time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
print("started")
for pid in (os.getpid(), os.getppid(), child.pid):
    pathlib.Path(sys.argv[1], f"{pid}.pid").touch()
time.sleep(300)
"""

LEAVES_A_DAEMON = """
import os, pathlib, subprocess, sys

daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
pathlib.Path(sys.argv[1], f"{daemon.pid}.pid").touch()
"""


def script(folder, text):
    (folder / "script.py").write_text(text)
    return folder / "script.py"


def pids(folder):
    return [int(file.stem) for file in folder.glob("*.pid")]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def listeners(process):
    try:
        return {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    except (psutil.NoSuchProcess, psutil.AccessDenied):  # it has just ended
        return set()


@pytest.mark.parametrize(("nnodes", "per_node"), [(1, 2), (2, 1)])
def test_a_job_restarts_and_listens_on_loopback_only(
    nnodes, per_node, start_method, tmp_path, capfd, monkeypatch
):
    monkeypatch.setenv("PET_STANDALONE", "1")
    options = {"nnodes": nnodes, "nproc_per_node": per_node, "max_restarts": 1}
    earlier = set(psutil.Process().children(recursive=True))
    addresses = set()

    def all_ranks_are_holding():
        for process in set(psutil.Process().children(recursive=True)) - earlier:
            addresses.update(listeners(process))
        return running.done() or len(pids(tmp_path)) == 2

    with ThreadPoolExecutor() as pool:
        running = pool.submit(torchrun, script(tmp_path, CRASHES_ONCE), tmp_path, **options)
        wait_until(all_ranks_are_holding, seconds=150)
        ranks = [psutil.Process(pid) for pid in pids(tmp_path)]
        agents = {rank.parent() for rank in ranks}
        by_ranks, by_agents = (set().union(*map(listeners, group)) for group in (ranks, agents))
        commands = [agent.cmdline() for agent in agents]
        (tmp_path / "seen").touch()
        job = running.result()

    assert by_ranks == by_agents == {"127.0.0.1"}
    assert addresses <= {"127.0.0.1", "::1"}
    is_stock = [command[2:4] == ["-m", "torch.distributed.run"] for command in commands]
    assert is_stock == [start_method == "spawn"] * nnodes
    lines = [f"[rank {rank}] node {rank // per_node} counts 2" for rank in range(2)]
    out, err = capfd.readouterr()
    assert out.splitlines() == [*lines, "torchrun restarted every rank (restart 1)", *lines]
    assert err == ""
    assert all("a warning" in text for text in job.attempts[1].errors)
    assert not any(process.is_running() for process in [*ranks, *agents])


def test_a_failure_shows_the_ranks_error(start_method, tmp_path):
    with pytest.raises(TorchrunError, match=r"\[rank 0\] ZeroDivisionError"):
        torchrun(script(tmp_path, "1 / 0"), nproc_per_node=1)


def test_the_time_limit_ends_the_agent(start_method, tmp_path):
    forked.warm_up()
    earlier = set(psutil.Process().children(recursive=True))
    with pytest.raises(TorchrunTimeout, match="stopped after 1 seconds"):
        torchrun(script(tmp_path, NEVER_ENDS), tmp_path, timeout=1)
    assert set(psutil.Process().children(recursive=True)) <= earlier
    assert not any(map(alive, pids(tmp_path)))


def test_a_forked_job_leaves_not_even_a_daemon(tmp_path):
    torchrun(script(tmp_path, LEAVES_A_DAEMON), tmp_path, start_method="fork")
    assert len(pids(tmp_path)) == 2
    assert not any(map(psutil.pid_exists, pids(tmp_path)))


@pytest.mark.slow
def test_a_job_fails_and_ends_when_the_fork_server_is_killed(tmp_path):
    with ThreadPoolExecutor() as pool:
        path = script(tmp_path, NEVER_ENDS)
        running = pool.submit(torchrun, path, tmp_path, start_method="fork")
        wait_until(lambda: len(pids(tmp_path)) == 5, seconds=90)
        forked.warm_up().process.kill()
        with pytest.raises(TorchrunError, match="failed"):
            running.result()
    wait_until(lambda: not any(map(alive, pids(tmp_path))), seconds=20)
    assert call_under_torchrun(int, start_method="fork").results == [0, 0]


@pytest.mark.parametrize(
    "ending",
    [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL],
    ids=lambda ending: ending.name,
)
def test_nothing_outlives_the_caller(ending, start_method, tmp_path):
    code = (
        "import signal, sys; from ddplab.torchrun import torchrun; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); torchrun(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, script(tmp_path, NEVER_ENDS), tmp_path]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as caller:
        try:
            wait_until(lambda: len(pids(tmp_path)) == 5, seconds=90)
        finally:
            caller.send_signal(ending)
        shown = caller.communicate()[0]
    if ending == signal.SIGINT:
        assert shown == "[rank 0] started\n[rank 1] started\n"
    else:
        wait_until(lambda: not any(map(alive, pids(tmp_path))), seconds=20)
    assert not any(map(alive, pids(tmp_path)))


def test_bad_arguments_are_refused(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no script"):
        torchrun(tmp_path / "missing.py")
    with pytest.raises(ValueError, match="must be positive"):
        torchrun(script(tmp_path, ""), nnodes=0)
    with pytest.raises(ValueError, match="start_method must be"):
        torchrun(script(tmp_path, ""), start_method="thread")
    monkeypatch.setenv(START_METHOD_VARIABLE, "thread")
    with pytest.raises(ValueError, match="start_method must be"):
        torchrun(script(tmp_path, ""))


def test_an_abort_at_shutdown_does_not_fail_a_function_that_has_returned(start_method):
    def finish():
        atexit.register(os.abort)
        print("done", end="")
        return 7

    outcome = call_under_torchrun(finish, world_size=1)
    assert (outcome.results, outcome.output) == ([7], ["done"])


def test_the_fork_server_is_left_alone_while_the_agents_run(tmp_path, monkeypatch):
    """An interrupt that fell in a request would lose what the ranks have printed."""
    requests, ask = [], ForkServer.ask

    def noted(server, request, descriptors):
        requests.append(request[0])
        return ask(server, request, descriptors)

    monkeypatch.setattr(ForkServer, "ask", noted)
    with pytest.raises(TorchrunError, match="stopped after"):
        torchrun(script(tmp_path, "import time; time.sleep(300)"), timeout=0.5, start_method="fork")
    assert requests == ["start", "stop"]
