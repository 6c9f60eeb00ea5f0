"""Who a rank is on a cluster: its node's ranks, its own numbers, and its physical GPU."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from ddpgrade.kit import PerRank, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, raised
from ddpgrade.kit.expect import expect, expect_type
from ddpgrade.kit.words import brief, briefly


@exercise(
    hints=[
        "Take one host. Which other hosts get their ranks before it, and how many do they take?",
        "A host's first rank is the total of the counts of the hosts whose names come before its "
        "own. Strings can be compared with `<`.",
        "Add up the counts of all names that are less than `host`. From that number, make a "
        "range as long as this host's own count, and turn it into a list.",
    ],
)
def rank_block(trial: Trial) -> None:
    count = trial.world_size  # each rank plays one agent
    letters = [f"node-{chr(ord('a') + place)}" for place in range(count)]
    numbered = [*(f"gpu{10 + place}" for place in range(count - 1)), "gpu9"]  # in order, as text
    sizes, in_order, shuffled = trial.uneven_sizes(), list(trial.ranks), trial.randperm(count)
    stages = [
        (letters, [trial.randint(2, 8)] * count, in_order, "those aren't this host's ranks."),
        (letters, sizes, in_order, "it goes wrong when the nodes differ in size."),
        (letters, sizes[::-1], in_order, "it goes wrong when the nodes differ in size."),
        (letters, sizes, in_order[::-1], "it goes by the order of arrival."),
        (letters, sizes, shuffled, "it goes by the order of arrival."),
        (numbered, sizes, shuffled, "it doesn't sort the names as text."),
    ]
    cases = [{names[i]: counts[i] for i in arrival} for names, counts, arrival, _ in stages]
    by_case = trial.call_each((agents, PerRank(agents)) for agents in cases)
    for (_, counts, arrival, mistake), agents, results in zip(stages, cases, by_case, strict=True):
        expect_type(results, list, advice="list(...) makes one of a range.")
        edges = [0, *accumulate(counts)]
        for host, place, result in zip(agents, arrival, results, strict=True):
            if any(not isinstance(rank, int) for rank in result):
                raise Wrong("the ranks must be ints.", f"It returned {brief(result)}.")
            if result != (expected := list(range(edges[place], edges[place + 1]))):
                local = all(own and own[0] == 0 for own in results)
                raise Wrong(
                    "it returns local ranks." if local else mistake,
                    f"With agents = {agents}, it gives {host!r} {brief(result)}.",
                    f"torchrun would give it {brief(expected)}.",
                )


Identity = tuple[int, int, int]  # rank, local rank, world size
ALONE = (0, 0, 1)
TAUGHT = ["RANK", "LOCAL_RANK", "WORLD_SIZE"]  # the variables that a verdict shows
TAUGHT += [f"SLURM_{name}" for name in ("PROCID", "LOCALID", "NTASKS", "NODEID", "STEP_ID")]
MISSING_VARIABLE = Crash(
    raised(KeyError),
    "it needs a variable that isn't always there.",
    "Each way of starting sets other variables, and plain `python` sets none.",
    show="all",
)


class Start(NamedTuple):
    """One way to start a process, and the verdict on an answer that misreads it."""

    command: str
    variables: dict[str, int]
    identity: Identity
    mistake: str
    advice: str = ""

    def env(self) -> dict[str, str]:
        return {"LANG": "C"} | {name: str(value) for name, value in self.variables.items()}


def _starts(node: int, local: int, nodes: int, per_node: int, job: int) -> Iterator[Start]:
    """The variables are those of Slurm 22.05, which tests/cluster compares with the real thing."""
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

    yield Start("`torchrun`", torchrun, place, "it misreads torchrun's variables.")
    yield Start("`python`", {}, ALONE, "a process that nothing launched is alone.")
    for step in (0, 1):
        yield Start("`srun python`", slurm(*place, step), place, "it misreads srun's variables.")
    mistake = "it takes the agent's numbers for the rank's."
    advice = "Both sets of variables are there. Which process was Slurm counting?"
    for agent in (node, nodes - 1 - node):  # Slurm and torchrun needn't order the nodes alike
        variables = slurm(agent, 0, nodes, step=0) | torchrun
        yield Start("`srun torchrun`", variables, place, mistake, advice)
    mistake = "it would wait for tasks that were never started."
    advice = "The job has room for more tasks, but only srun starts them. How can you tell?"
    yield Start("`python` in a batch script", slurm(0, 0, world), ALONE, mistake, advice)


@exercise(
    hints=[
        "There are three answers: torchrun's numbers, Slurm's, and those of a process that is "
        "alone. For each, which variable tells you that it applies?",
        "Under `srun torchrun` both sets are there, so the order of your tests matters. And a "
        "batch script has `SLURM_PROCID` too: look in the table for what only `srun` sets.",
        'If `"RANK"` is in `env`, read torchrun\'s three. Otherwise, if `"SLURM_STEP_ID"` is, '
        "read Slurm's three. Otherwise the process is alone. Convert with `int`.",
    ],
)
def find_identity(trial: Trial) -> None:
    nodes = trial.world_size + trial.randint(0, 60)
    per_node, job = trial.randint(4, 8), trial.randint(1000, 9999)
    played = [0, *range(nodes - trial.world_size + 1, nodes)]  # the node that each rank stands on
    cases: list[tuple[Start, ...]] = []
    for local_ranks in ([per_node - 1 - node % 2 for node in played], [0] * len(played)):
        places = zip(played, local_ranks, strict=True)
        cases += zip(*(_starts(*place, nodes, per_node, job) for place in places), strict=True)
    envs = [(PerRank(start.env() for start in by_node),) for by_node in cases]
    by_case = trial.call_each(envs, crashes=[MISSING_VARIABLE])
    for results in by_case:
        expect_type(results, tuple)
        for result in results:
            seen = f"It returned {brief(result)}. The values of an environment are strings."
            expect(list(map(type, result)) == [int] * 3, "it must return three ints.", seen)
    own = [(rank, rank, trial.world_size) for rank in trial.ranks]
    if all(results == own for results in by_case):
        seen = "Whatever it was given, it returned the numbers of the process that it ran in."
        raise Wrong("it doesn't look at `env`.", seen)
    for by_node, results in zip(cases, by_case, strict=True):
        for rank in reversed(trial.ranks):  # on the first node, rank and local rank are equal
            if results[rank] != by_node[rank].identity:
                raise _wrong_identity(by_node[rank], results[rank])


def _wrong_identity(start: Start, result: Identity) -> Wrong:
    shown = (f"{name}={start.variables[name]}" for name in TAUGHT if name in start.variables)
    seen = (
        f"Started by {start.command}, with {' '.join(shown) or 'none of the variables'},",
        f"it returned {result}. Its (rank, local rank, world size) are {start.identity}.",
    )
    if result == ALONE:
        return Wrong("it takes one of several ranks for a process that is alone.", *seen)
    if sorted(result) == sorted(start.identity):
        return Wrong("the numbers are in the wrong order.", *seen)
    return Wrong(start.mistake, *seen, start.advice)


GpuChoice = tuple[str, str | None, int]  # host, CUDA_VISIBLE_DEVICES, index
_MIXED_CASES = 12
MEETS_NONE = Crash(
    raised("'NoneType' object"),
    "it trips over a None.",
    "`visible` is None where the variable isn't set, and collectives return None.",
    show="all",
)


def _gpu_cases(trial: Trial) -> Iterator[tuple[list[GpuChoice], list[int], str]]:
    """Each rank's choice, the ranks that share a GPU, and the one mistake that the case tests."""
    ranks, order = trial.ranks, trial.randperm(trial.world_size)
    host, free = f"gpu{trial.randint(10, 99)}", len(ranks)  # no rank has GPU `free`, or above
    apart: list[GpuChoice] = [(host, None, rank) for rank in ranks]

    def changed(*choices: GpuChoice) -> list[GpuChoice]:
        replaced = dict(zip(order, choices, strict=False))
        return [replaced.get(rank, apart[rank]) for rank in ranks]

    yield apart, [], "it reports ranks that have a GPU each."
    if len(ranks) < 2:
        return
    pair, spare = sorted(order[:2]), (host, None, free)
    yield changed(spare, spare), pair, "it misses a plain clash."
    yield [(host, None, 0)] * len(ranks), list(ranks), "it misses a clash of all the ranks."
    choices: list[GpuChoice] = [(f"{host}-{rank}", None, 0) for rank in ranks]
    yield choices, [], "it takes GPUs on different hosts for the same one."
    choices = [(host, str(rank), 0) if rank < 10 else apart[rank] for rank in ranks]
    yield choices, [], "it compares indices, and not the GPUs that they stand for."
    choices = changed((host, "12,13", 0), (host, "14,15", 0)) if free <= 12 else apart
    yield choices, [], "it misreads GPU numbers of two digits."
    choices = changed((host, f"{free},{free + 1}", 0), (host, f"{free + 1},{free}", 1))
    yield choices, pair, "it misses one GPU under two indices."
    choices = changed(spare, (host, f"{free + 1},{free}", 1))
    mistake = "it misses a clash between a rank that has the variable and one that doesn't."
    yield choices, pair, mistake
    choices = changed((host, f"1{free}", 0), (f"{host}1", str(free), 0))
    yield choices, [], "it runs a host's name and a GPU's number together."
    if len(ranks) >= 4:
        other = (f"{host}-b", "2,3", 1)  # in turns, so that a list made GPU by GPU is out of order
        yield [spare, other, spare, other, *apart[4:]], [0, 1, 2, 3], "it misses a clash."
    for _ in range(_MIXED_CASES):
        yield *_mixed_case(trial, host), "it lists the wrong ranks."


def _mixed_case(trial: Trial, host: str) -> tuple[list[GpuChoice], list[int]]:
    """Ranks that are dealt to random GPUs of two hosts, and each see theirs in a way of its own."""
    choices: list[GpuChoice] = []
    users: dict[tuple[str, int], list[int]] = {}
    count = trial.world_size // 2 + 1  # of GPUs on a host
    for rank in trial.ranks:
        name, gpu = f"{host}-{trial.randint(0, 1)}", trial.randint(0, count - 1)
        users.setdefault((name, gpu), []).append(rank)
        order = trial.randperm(count + 1)
        listing = (name, ",".join(map(str, order)), order.index(gpu))
        choices.append(listing if trial.randint(0, 2) else (name, None, gpu))
    return choices, sorted(rank for ranks in users.values() if len(ranks) > 1 for rank in ranks)


@exercise(
    world_sizes=(3, 4),
    hints=[
        "First give this rank's GPU a name that means the same to every rank of the job. What "
        "does that name have to include?",
        "The host and the physical number. Split `visible` at the commas and look up `index`; "
        'mind that `"2"` is not `2`. Then every rank needs the name of every other rank\'s GPU.',
        "Collect the `(host, number)` pairs with `dist.all_gather_object`, and return the "
        "positions of those that occur more than once in the list.",
    ],
)
def shared_gpus(trial: Trial) -> None:
    cases = list(_gpu_cases(trial))
    args = [tuple(map(PerRank, zip(*choices, strict=True))) for choices, _, _ in cases]
    by_case = trial.call_each(args, crashes=[MEETS_NONE])
    for (choices, sharing, mistake), results in zip(cases, by_case, strict=True):
        expect_type(results, list)
        for result in results:
            if any(type(rank) is not int for rank in result):
                raise Wrong("the list must hold ranks, as ints.", f"It returned {brief(result)}.")
        if all(result == sharing for result in results):
            continue
        if any(result != results[0] for result in results):
            mistake = "the ranks return different lists."
        elif sorted(results[0]) == sharing:
            mistake = "the list isn't in ascending order."
        elif set(results[0]) == set(sharing):
            mistake = "it lists a rank more than once."
        elif results[0] and results[0] in (sharing[1:], sharing[:-1]):
            mistake = "it leaves out one of the ranks that share a GPU."
        table = [
            f"  rank {rank}: host {host!r}, visible {visible!r}, index {index}"
            for rank, (host, visible, index) in enumerate(choices)
        ]
        seen = f"The ranks returned {briefly(results)}. All should return {sharing}."
        raise Wrong(mistake, *table, seen)
