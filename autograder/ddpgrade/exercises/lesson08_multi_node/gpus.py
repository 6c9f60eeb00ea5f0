"""Which ranks have taken the same physical GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.words import brief, briefly

Choice = tuple[str, str | None, int]  # host, CUDA_VISIBLE_DEVICES, index


@dataclass(frozen=True)
class _Case:
    """Built around a known clash. Each adds one difficulty, which `mistake` names."""

    choices: list[Choice]
    sharing: list[int]
    mistake: str


def _cases(trial: Trial) -> Iterator[_Case]:
    ranks = range(trial.world_size)
    order = torch.randperm(len(ranks), generator=trial.generator).tolist()
    host, free = f"gpu{trial.randint(10, 99)}", len(ranks)  # no rank has GPU `free`, or above
    apart: list[Choice] = [(host, None, rank) for rank in ranks]

    def changed(*choices: Choice) -> list[Choice]:
        replaced = dict(zip(order, choices, strict=False))
        return [replaced.get(rank, apart[rank]) for rank in ranks]

    yield _Case(apart, [], "it reports ranks that have a GPU each.")
    if len(ranks) < 2:
        return
    pair, spare = sorted(order[:2]), (host, None, free)
    yield _Case(changed(spare, spare), pair, "it misses a plain clash.")
    yield _Case([(host, None, 0)] * len(ranks), list(ranks), "it misses a clash of all the ranks.")
    yield _Case(
        [(f"{host}-{rank}", None, 0) for rank in ranks],
        [],
        "it takes GPUs on different hosts for the same one.",
    )
    yield _Case(
        [(host, str(rank % 10), 0) if rank < 10 else apart[rank] for rank in ranks],
        [],
        "it compares indices, and not the GPUs that they stand for.",
    )
    yield _Case(
        changed((host, "12,13", 0), (host, "14,15", 0)) if free <= 12 else apart,
        [],
        "it misreads GPU numbers of two digits.",
    )
    yield _Case(
        changed((host, f"{free},{free + 1}", 0), (host, f"{free + 1},{free}", 1)),
        pair,
        "it misses one GPU under two indices.",
    )
    yield _Case(
        changed(spare, (host, f"{free + 1},{free}", 1)),
        pair,
        "it misses a clash between a rank that has the variable and one that doesn't.",
    )
    yield _Case(
        changed((host, f"1{free}", 0), (f"{host}1", str(free), 0)),
        [],
        "it runs a host's name and a GPU's number together.",
    )
    if len(ranks) >= 4:
        # In turns, so that a list made GPU by GPU is out of order.
        other = (f"{host}-b", "2,3", 1)
        yield _Case([spare, other, spare, other, *apart[4:]], [0, 1, 2, 3], "it misses a clash.")


def _ask(answer: Answer, cases: list[list[Choice]]) -> list[Any]:
    return [answer(*mine(choices)) for choices in cases]


def _explain(error: LaunchError) -> Wrong | None:
    if error.kind == "exception" and "'NoneType' object" in error.diagnosis.cause:
        return Wrong(
            "it trips over a None.",
            *str(error).splitlines(),
            "`visible` is None where the variable isn't set, and collectives return None.",
        )
    return None


@exercise(
    world_sizes=(3, 4),
    hints=[
        "First give this rank's GPU a name that means the same to every rank of the job. What "
        "does that name have to include?",
        "The host and the physical number. Split `visible` at the commas and look up `index`; "
        'mind that "2" is not 2. Then every rank needs every rank\'s name.',
        "Collect the (host, number) pairs with dist.all_gather_object, and return the positions "
        "of those that occur more than once in the list.",
    ],
)
def shared_gpus(trial: Trial) -> None:
    cases = list(_cases(trial))
    run = trial.run(_ask, [case.choices for case in cases], explain=_explain)
    for case, results in zip(cases, zip(*run.results, strict=True), strict=True):
        expect_type(results, list, "a list")
        for result in results:
            if any(type(rank) is not int for rank in result):
                raise Wrong("the list must hold ranks, as ints.", f"It returned {brief(result)}.")
        if all(result == case.sharing for result in results):
            continue
        mistake = case.mistake
        if any(result != results[0] for result in results):
            mistake = "the ranks return different lists."
        elif sorted(results[0]) == case.sharing:
            mistake = "the list isn't in ascending order."
        elif set(results[0]) == set(case.sharing):
            mistake = "it lists a rank more than once."
        elif results[0] and results[0] in (case.sharing[1:], case.sharing[:-1]):
            mistake = "it leaves out one of the ranks that share a GPU."
        raise Wrong(
            mistake,
            *(
                f"  rank {rank}: host {host!r}, visible {visible!r}, index {index}"
                for rank, (host, visible, index) in enumerate(case.choices)
            ),
            f"The ranks returned {briefly(results)}. All should return {case.sharing}.",
        )
