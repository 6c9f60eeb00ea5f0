"""A process's numbers, whichever of torchrun and Slurm started it.

The variables are those of Slurm 22.05, which tests/cluster holds to the real thing.
"""

from dataclasses import dataclass
from typing import Any

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.words import brief

Identity = tuple[int, int, int]
_ALONE = (0, 0, 1)
_TAUGHT = ["RANK", "LOCAL_RANK", "WORLD_SIZE"]
_TAUGHT += [f"SLURM_{name}" for name in ("PROCID", "LOCALID", "NTASKS", "NODEID", "STEP_ID")]


@dataclass(frozen=True)
class _Process:
    start: str
    variables: dict[str, int]
    identity: Identity
    mistake: str
    advice: str = ""

    @property
    def env(self) -> dict[str, str]:
        return {"LANG": "C"} | {name: str(value) for name, value in self.variables.items()}


def _on_node(node: int, nodes: int, per_node: int, local: int, job: int) -> list[_Process]:
    rank, world = node * per_node + local, nodes * per_node
    place = rank, local, world
    torchrun = {"RANK": rank, "LOCAL_RANK": local, "WORLD_SIZE": world}
    torchrun |= {"LOCAL_WORLD_SIZE": per_node, "GROUP_RANK": node}

    def slurm(task: int, local_task: int, tasks: int, step: int | None = None) -> dict[str, int]:
        named = {"JOB_ID": job, "PROCID": task, "LOCALID": local_task, "NTASKS": tasks}
        named |= {"NODEID": task * nodes // tasks, "NNODES": nodes, "JOB_NUM_NODES": nodes}
        if step is not None:
            named |= {"STEP_ID": step, "STEPID": step, "STEP_NUM_TASKS": tasks}
        return {f"SLURM_{name}": value for name, value in named.items()}

    return [
        _Process("`torchrun`", torchrun, place, "it misreads torchrun's variables."),
        _Process("`python`", {}, _ALONE, "a process that nothing launched is alone."),
        *(
            _Process(
                "`srun python`",
                slurm(rank, local, world, step),
                place,
                "it misreads srun's variables.",
            )
            for step in (0, 1)
        ),
        _Process(
            "`srun torchrun`",
            slurm(node, 0, nodes, step=0) | torchrun,
            place,
            "it takes the agent's numbers for the rank's.",
            "Both sets of variables are there. Which process was Slurm counting?",
        ),
        _Process(
            "`python` in a batch script",
            slurm(0, 0, world),
            _ALONE,
            "it would wait for tasks that were never started.",
            "The job has room for more tasks, but only srun starts them. How can you tell?",
        ),
    ]


def _ask(answer: Answer, envs: list[list[dict[str, str]]]) -> list[Any]:
    return [answer(env) for env in mine(envs)]


def _explain(error: LaunchError) -> Wrong | None:
    if error.kind == "exception" and "KeyError" in error.diagnosis.cause:
        return Wrong(
            "it needs a variable that isn't always there.",
            *str(error).splitlines(),
            "Each way of starting sets other variables, and plain `python` sets none.",
        )
    return None


@exercise(
    hints=[
        "There are three answers: torchrun's numbers, Slurm's, and those of a process that is "
        "alone. For each, which variable tells you that it applies?",
        "Under `srun torchrun` both sets are there, so the order of your tests matters. And a "
        "batch script has SLURM_PROCID too: look in the table for what only srun sets.",
        'If "RANK" is in env, read torchrun\'s three. Otherwise, if "SLURM_STEP_ID" is, read '
        "Slurm's three. Otherwise the process is alone. Convert with int.",
    ],
)
def find_identity(trial: Trial) -> None:
    nodes, per_node, job = trial.world_size, trial.randint(4, 8), trial.randint(1000, 9999)
    by_node = [
        _on_node(node, nodes, per_node, per_node - 1 - node % 2, job) for node in range(nodes)
    ]
    envs = [[process.env for process in processes] for processes in by_node]
    returned = trial.run(_ask, envs, explain=_explain).results
    for results in zip(*returned, strict=True):
        expect_type(results, tuple, "a tuple")
        for result in results:
            if len(result) != 3 or any(type(number) is not int for number in result):
                raise Wrong(
                    "it must return three ints.",
                    f"It returned {brief(result)}. The values of an environment are strings.",
                )
    if all(result == (node, node, nodes) for node in range(nodes) for result in returned[node]):
        raise Wrong(
            "it doesn't look at `env`.",
            "Whatever it was given, it returned the numbers of the process that it ran in.",
        )
    for case in range(len(envs[0])):
        for node in reversed(range(nodes)):  # on the first node, rank and local rank are equal
            _judge(by_node[node][case], returned[node][case])


def _judge(process: _Process, result: Identity) -> None:
    if result == process.identity:
        return
    mistake, advice = process.mistake, process.advice
    if result == _ALONE:
        mistake, advice = "it takes one of several ranks for a process that is alone.", ""
    elif sorted(result) == sorted(process.identity):
        mistake, advice = "the numbers are in the wrong order.", ""
    shown = (f"{name}={process.variables[name]}" for name in _TAUGHT if name in process.variables)
    raise Wrong(
        mistake,
        f"Started by {process.start}, with {' '.join(shown) or 'none of the variables'},",
        f"it returned {result}. Its (rank, local rank, world size) are {process.identity}.",
        *filter(None, [advice]),
    )
