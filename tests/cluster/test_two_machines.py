"""Lesson 08's train.py under stock torchrun, across two network namespaces."""

import os

import psutil
import pytest

from tests.cluster import reference
from tests.cluster.machines import ADDRESSES, PATIENCE, finish, require, two_machines
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def machines(tmp_path):
    require()
    reference.copy_to(tmp_path)
    with two_machines(tmp_path) as both:
        yield both


def agent(machine, ranks, *options, endpoint="node-a", env=()):
    return machine.start(
        *("torchrun", "--nnodes=2", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"),
        *(f"--rdzv-endpoint={endpoint}:29400", "--rdzv-id=job", *options),
        *("train.py", f"--epochs={reference.EPOCHS}", f"--output={machine.name}/weights.pt"),
        env=env,
    )


def test_two_agents_of_two_ranks_reach_one_processs_weights(machines, tmp_path):
    outputs = [finish(started) for started in [agent(machine, 2) for machine in machines]]
    assert list(map(reference.placement, outputs)) == [
        {0: ("node-a", 0), 1: ("node-a", 1)},
        {2: ("node-b", 0), 3: ("node-b", 1)},
    ]
    reference.assert_trained(tmp_path / "node-a" / "weights.pt", world_size=4)
    assert not (tmp_path / "node-b").exists()


def test_uneven_nodes_are_numbered_by_name_whoever_is_the_endpoint_or_first(machines, tmp_path):
    a, b = machines
    first = agent(b, 3, endpoint="node-b")
    wait_until(lambda: ":29400" in b.run("ss", "-Hltn"), lambda: "node-b serves no store", PATIENCE)
    second = agent(a, 1, endpoint="node-b")
    assert reference.placement(finish(second)) == {0: ("node-a", 0)}
    assert reference.placement(finish(first)) == {n + 1: ("node-b", n) for n in range(3)}
    reference.assert_trained(tmp_path / "node-a" / "weights.pt", world_size=4)


def test_an_agent_starts_no_rank_while_a_node_is_missing(machines):
    output = finish(agent(machines[0], 2, "--rdzv-conf=join_timeout=2"), succeeds=False)
    assert "RendezvousTimeoutError" in output
    assert reference.placement(output) == {}


def test_localhost_as_the_endpoint_leaves_each_agent_alone(machines):
    agents = [agent(m, 1, "--rdzv-conf=join_timeout=10", endpoint="localhost") for m in machines]
    for started in agents:
        assert "RendezvousTimeoutError" in finish(started, succeeds=False)


def test_an_endpoint_where_no_agent_runs_is_a_connection_error(machines):
    alone = agent(machines[1], 1, "--rdzv-conf=read_timeout=2")
    assert "RendezvousConnectionError" in finish(alone, succeeds=False)


def test_agents_with_different_ids_do_not_meet(machines):
    agents = [agent(m, 1, "--rdzv-conf=join_timeout=20", f"--rdzv-id={m.name}") for m in machines]
    # The store goes with node-a's agent, so the other's error depends on who gives up first.
    outputs = [finish(started, succeeds=False) for started in agents]
    assert "RendezvousTimeoutError" in outputs[0]
    assert reference.placement("".join(outputs)) == {}


def test_with_node_ranks_the_user_numbers_the_nodes(machines, tmp_path):
    command = ["torchrun", "--nnodes=2", "--master-addr=node-b", "--master-port=29500"]
    script = ["train.py", f"--epochs={reference.EPOCHS}"]
    agents = [m.start(*command, f"--node-rank={1 - n}", *script) for n, m in enumerate(machines)]
    output = "".join(map(finish, agents))
    assert reference.placement(output) == {0: ("node-b", 0), 1: ("node-a", 0)}
    reference.assert_trained(tmp_path / "weights.pt", world_size=2)


@pytest.fixture
def named_after_loopback(machines):
    """Each takes its own name for a loopback address, as a stock Debian or Ubuntu does."""
    for machine in machines:
        hosts = machine.folder / f"hosts-{machine.name}"
        shared = (machine.folder / "hosts").read_text()
        hosts.write_text(shared.replace(ADDRESSES[machine.name], "127.0.1.1"))
        machine.run("mount", "--bind", hosts, "/etc/hosts")
    return machines


def test_on_loopback_the_agents_meet_and_the_ranks_do_not(named_after_loopback):
    agents = [agent(machine, 1) for machine in named_after_loopback]
    wait_until(
        lambda: any(started.poll() for started in agents), lambda: "no agent failed", PATIENCE
    )
    output = finish(next(started for started in agents if started.poll()), succeeds=False)
    assert len(reference.placement(output)) == 1
    assert "connectFullMesh" in output and "127.0.1.1" in output


def test_naming_the_interface_mends_that(named_after_loopback, tmp_path):
    for started in [agent(m, 1, env={"GLOO_SOCKET_IFNAME": "eth0"}) for m in named_after_loopback]:
        finish(started)
    reference.assert_trained(tmp_path / "node-a" / "weights.pt", world_size=2)


def test_the_machines_leave_no_process_behind(tmp_path):
    require()
    with two_machines(tmp_path) as both:
        for machine in both:
            assert os.readlink(f"/proc/{machine.init.pid}/ns/net") != os.readlink(
                "/proc/self/ns/net"
            )
            machine.run("sh", "-c", "setsid sleep 1000 >/dev/null 2>&1 &")
        daemons = [child for machine in both for child in machine.init.children()]
        assert len(daemons) == 2
    assert not any(map(psutil.Process.is_running, daemons))
