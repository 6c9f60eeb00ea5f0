"""Comparing the ranks' values, which a reduction would merge."""

from typing import Any

import torch

from ddpgrade.checking.evidence import briefly, mine, require_type
from ddpgrade.checking.exercise import exercise
from ddpgrade.checking.trial import Answer, Trial
from ddpgrade.checking.verdict import Wrong
from ddpgrade.exercises.process_groups import LESSON
from ddpgrade.exercises.process_groups.probes import explain_none
from ddplab.analysis.words import listed


def _rank_each(answer: Answer, rounds: list[list[float]]) -> list[Any]:
    return [answer(mine(scores)) for scores in rounds]


@exercise(
    "best_rank",
    LESSON,
    hints=[
        "An all_reduce with MAX finds the best score, but forgets whose it was. Which collective "
        "keeps the ranks' values apart?",
        "After an all_gather, item r of the list is what rank r sent.",
        "Gather one-element tensors, join them with torch.cat, and look for the position of the "
        "largest. argmax gives the first, if there are several.",
    ],
)
def best_rank(trial: Trial) -> None:
    ranks = range(trial.world_size)
    rounds = []
    for winner in ranks:  # each rank wins once, by less than 1; the last time, below zero
        scores = [trial.randint(15, 60) / 100 + 0.001 for _ in ranks]
        scores[winner] = trial.randint(75, 95) / 100 + 0.001
        rounds.append([score - 3 * (winner == ranks[-1]) for score in scores])
    for tie in (0.3, 0.7):  # float32 rounds one up and the other down
        rounds.append([0.1, *[tie] * ranks[-1]] if len(ranks) > 2 else [tie] * len(ranks))
    try:
        _judge_choices(trial, rounds)
    except Wrong as wrong:
        failed_run = trial.last_run
        # Any other mistake shows again on scores that float32 holds exactly.
        _judge_choices(trial, torch.tensor(rounds, dtype=torch.float32).tolist())
        trial.last_run = failed_run
        raise Wrong(
            "it is misled by rounding.",
            *wrong.evidence[:1],
            "It is right on scores that float32 holds exactly. But torch.tensor(0.7).item() is "
            "0.699999988..., so a score that has been in a tensor no longer equals the Python "
            "float. Compare tensors with tensors, or use float64.",
        ) from None


def _judge_choices(trial: Trial, rounds: list[list[float]]) -> None:
    ranks = range(trial.world_size)
    by_rank = trial.run(_rank_each, rounds, explain=explain_none).results
    for scores, chosen in zip(rounds, zip(*by_rank, strict=True), strict=True):
        require_type(chosen, int, "an int", "It names a rank, not a score.")
        winner = scores.index(max(scores))
        if set(chosen) == {winner}:
            continue
        seen = f"With scores {briefly(scores)}, the ranks returned {listed(chosen)}."
        if len(set(chosen)) > 1:
            raise Wrong("the ranks disagree.", seen, "Each needs to know what the others scored.")
        if chosen[0] in ranks and scores[chosen[0]] == max(scores):
            raise Wrong("a tie goes to the wrong rank.", seen, "The lowest of them wins.")
        if all(isinstance(rank, int) and rank == 0 for own in by_rank for rank in own):
            raise Wrong(
                "it picks rank 0 whatever the scores are.",
                seen,
                "Print what you gathered. `[tensor] * n` is one tensor repeated in the list, so "
                "each rank's score overwrites the one before.",
            )
        lowest = chosen[0] in ranks and scores[chosen[0]] == min(scores)
        raise Wrong(
            "it picks the lowest score." if lowest else "it picks a rank that isn't the best.",
            seen,
            f"Rank {winner} has the highest.",
        )
