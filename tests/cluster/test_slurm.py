"""Lesson 08's train.sbatch, what the lesson says of Slurm, and the doctor, on a real Slurm."""

import json
import re
import shlex
import tempfile
from pathlib import Path

import pytest

from ddplab.checkup import slurm
from tests.cluster import reference
from tests.cluster.machines import finish, require, two_machines
from tests.cluster.slurm import PROGRAMS, start_slurm

pytestmark = pytest.mark.slow

# Each process writes a file of its own, since srun may interleave long lines of different tasks.
SHOW = """\
import json, os, tempfile
with tempfile.NamedTemporaryFile("w", suffix=".json", dir={folder!r}, delete=False) as file:
    json.dump(dict(os.environ), file)
"""


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    require(*PROGRAMS)
    with two_machines(tmp_path_factory.mktemp("slurm")) as machines:
        start_slurm(machines)
        yield machines[0]


@pytest.fixture
def submit(head, tmp_path):
    """Submits train.sbatch from a folder of its own, and returns the job's log."""
    reference.copy_to(tmp_path)

    def run(*options, args=(), env=(), succeeds=True):
        command = ["sbatch", "--wait", *options, "train.sbatch", f"--epochs={reference.EPOCHS}"]
        job = head.start(*command, *args, cwd=tmp_path, env=env)
        try:
            finish(job, succeeds)
        finally:
            log = "".join(file.read_text() for file in tmp_path.glob("ddp-*.out"))
            print(log)
        return log

    return run


@pytest.fixture
def environments(head, tmp_path):
    """The environment of each process that a command starts in place of {}."""

    def run(command):
        folder = tempfile.mkdtemp(dir=tmp_path)
        show = shlex.join(["python", "-c", SHOW.format(folder=folder)])
        head.run("sh", "-c", command.format(show, quoted=shlex.quote(show)))
        found = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
        return sorted(found, key=lambda env: env.get("SLURM_PROCID", ""))

    return run


def batch(options):
    return f"sbatch --wait --output=batch.out {options} --wrap={{quoted}}"


@pytest.mark.parametrize(
    ("options", "hosts"), [(["--nodes=1"], ["node-a"]), ([], ["node-a", "node-b"])]
)
def test_the_sbatch_file_trains_with_a_rank_for_each_gpu(submit, tmp_path, options, hosts):
    log = submit(*options)
    places = [(host, local_rank) for host in hosts for local_rank in (0, 1)]
    assert reference.placement(log) == dict(enumerate(places))
    assert log.count("CUDA_VISIBLE_DEVICES=0,1") == len(places)
    reference.assert_trained(tmp_path / "weights.pt", world_size=len(places))


def test_without_gpus_the_sbatch_file_must_be_told_how_many_ranks(submit, tmp_path):
    file = tmp_path / "train.sbatch"
    file.write_text(re.sub(r"#SBATCH --gpus-per-node.*\n", "", file.read_text()))
    assert "set RANKS_PER_NODE" in submit(succeeds=False)
    submit(env={"RANKS_PER_NODE": "1"})
    reference.assert_trained(tmp_path / "weights.pt", world_size=2)


def test_a_node_whose_gpus_do_not_work_fails_the_job(submit):
    log = submit("--nodes=1", args=["--device=cuda"], succeeds=False)
    assert "node-a has 2 rank(s) and 0 usable GPU(s)" in log


def test_without_srun_one_agent_waits_in_vain(submit, tmp_path):
    file = tmp_path / "train.sbatch"
    file.write_text(re.sub(r"(?m)^srun .*\n", "", file.read_text()))
    log = submit(env={"PET_RDZV_CONF": "join_timeout=2"}, succeeds=False)
    assert "RendezvousTimeoutError" in log
    assert reference.placement(log) == {}


def numbers(found, *names):
    return [tuple(env.get(f"SLURM_{name}") for name in names) for env in found]


def test_a_batch_script_runs_once_yet_looks_like_the_first_of_all_tasks(environments):
    found = environments(batch("--nodes=2 --ntasks-per-node=2"))
    assert numbers(found, "PROCID", "LOCALID", "NTASKS", "STEP_ID") == [("0", "0", "4", None)]


def test_srun_numbers_its_tasks_and_sets_nothing_for_pytorch(environments):
    found = environments("srun --nodes=2 --ntasks-per-node=2 {}")
    expected = [(str(task), str(task % 2), "4", "0") for task in range(4)]
    assert numbers(found, "PROCID", "LOCALID", "NTASKS", "STEP_ID") == expected
    assert not any({"RANK", "WORLD_SIZE", "MASTER_ADDR"} & env.keys() for env in found)


def test_ranks_inherit_their_agents_task_number(environments):
    options = "--nnodes=2 --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=node-a:29400"
    found = environments(f"srun --nodes=2 torchrun {options} --no-python {{}}")
    found.sort(key=lambda env: env["RANK"])
    assert [env["RANK"] for env in found] == ["0", "1", "2", "3"]
    expected = [(task, "0", "2", "0") for task in "0011"]
    assert numbers(found, "PROCID", "LOCALID", "NTASKS", "STEP_ID") == expected


@pytest.mark.parametrize(
    ("command", "visible"),
    [
        ("srun --nodes=1 --ntasks=2 --gpus-per-node=2 {}", ["0,1", "0,1"]),
        ("srun --nodes=1 --ntasks=2 --gpus-per-task=1 {}", ["0", "1"]),
        # While another job holds the first two.
        (
            "salloc -w node-a --gpus-per-node=2 env -u SLURM_JOB_ID -u SLURM_JOBID "
            "srun -w node-a --gpus-per-node=2 {}",
            ["2,3"],
        ),
    ],
)
def test_slurm_shows_a_task_the_gpus_that_it_may_use(environments, command, visible):
    assert [env["CUDA_VISIBLE_DEVICES"] for env in environments(command)] == visible


def diagnosis(env):
    """For two ranks. Slurm's choice of visible GPUs stands in for nvidia-smi's list."""
    visible = len(re.findall(r"\d+", env.get("CUDA_VISIBLE_DEVICES", "")))
    return list(slurm.examine(env, installed=True, visible_gpus=visible, ranks=2))


GRANT = "--nodes=1 --gpus-per-node=2 --cpus-per-task=4"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("{}", ["problem .*in no job"]),
        (batch(GRANT), [r"ok job \d+ has 2 GPUs and 4 CPUs on node-"]),
        (f"srun {GRANT} {{}}", [r"ok this step of job \d+ has 2 GPUs and 4 CPUs on node-"]),
        (f"salloc {GRANT} {{}}", ["problem .*isn't on one of its nodes"]),
        (f"salloc {GRANT} srun {{}}", ["ok .*has 2 GPUs"]),
        (f"salloc {GRANT} srun --gpus-per-node=1 {{}}", ["problem .*this step .* has 1 GPU "]),
        (f"srun -w node-a {GRANT} salloc -w node-b {{}}", ["problem .*isn't on one of its nodes"]),
        ("srun --cpus-per-task=2 {}", ["problem .*has 0 GPUs and 2 CPUs"]),
        ("srun --gres=gpu:2 {}", ["ok .*2 GPUs and 1 CPU ", "caution .*share 1 CPU"]),
        (
            "srun --nodes=1 --ntasks=2 --gpus-per-task=1 {}",
            ["ok .*2 GPUs", "caution .*granted 2 GPUs and can see 1"],
        ),
    ],
)
def test_the_doctor_reads_slurms_variables(environments, command, expected):
    found = [f"{remark.status} {remark.text}" for remark in diagnosis(environments(command)[0])]
    assert len(found) == len(expected), found
    assert all(map(re.match, expected, found)), found


def test_the_doctors_own_remedy_satisfies_it(environments):
    (remark,) = diagnosis({})
    (command,) = re.findall(r"`(srun .*) --pty bash`", remark.remedy)
    assert [found.status for found in diagnosis(environments(command + " {}")[0])] == ["ok"]


def test_the_command_reports_the_grant(head):
    output = head.run("sh", "-c", f"srun {GRANT} ddplab doctor || true")
    assert re.search(r"ok +Slurm +this step of job \d+ has 2 GPUs and 4 CPUs", output), output
