"""The ranks that the rendezvous gives each agent."""

from itertools import accumulate
from typing import Any

import torch

from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.words import brief

Agents = dict[str, int]


def _ask(answer: Answer, cases: list[Agents]) -> list[Any]:
    """Each rank plays one agent."""
    return [answer(dict(agents), mine(list(agents))) for agents in cases]


@exercise(
    hints=[
        "Take one host. Which other hosts get their ranks before it, and how many do they take?",
        "A host's first rank is the total of the counts of the hosts whose names come before its "
        "own. Strings can be compared with <.",
        "Add up the counts of all names that are less than `host`. From that number, make a "
        "range as long as this host's own count, and turn it into a list.",
    ],
)
def rank_block(trial: Trial) -> None:
    count = trial.world_size
    letters = [f"node-{chr(ord('a') + place)}" for place in range(count)]
    numbered = [*(f"gpu{10 + place}" for place in range(count - 1)), "gpu9"]  # in order, as text
    sizes, in_order = trial.uneven_sizes(), list(range(count))
    shuffled = torch.randperm(count, generator=trial.generator).tolist()
    stages = [
        (letters, [trial.randint(2, 8)] * count, in_order, "those aren't this host's ranks."),
        (letters, sizes, in_order, "it goes wrong when the nodes differ in size."),
        (letters, sizes, in_order[::-1], "it goes by the order of arrival."),
        (letters, sizes, shuffled, "it goes by the order of arrival."),
        (numbered, sizes, shuffled, "it doesn't sort the names as text."),
    ]
    cases = [{names[i]: counts[i] for i in arrival} for names, counts, arrival, _ in stages]
    by_case = zip(*trial.run(_ask, cases).results, strict=True)
    for (_, counts, arrival, mistake), agents, results in zip(stages, cases, by_case, strict=True):
        expect_type(results, list, "a list", "list(...) makes one of a range.")
        edges = [0, *accumulate(counts)]
        for host, place, result in zip(agents, arrival, results, strict=True):
            expected = list(range(edges[place], edges[place + 1]))
            if any(not isinstance(rank, int) for rank in result):
                raise Wrong("the ranks must be ints.", f"It returned {brief(result)}.")
            if result == expected:
                continue
            if all(own and own[0] == 0 for own in results):
                mistake = "it returns local ranks."
            raise Wrong(
                mistake,
                f"With agents = {agents}, it gives {host!r} {brief(result)}.",
                f"torchrun would give it {brief(expected)}.",
            )
