"""A dataset that is drawn at random, and must be the same on every rank."""

from typing import Any

import torch
import torch.distributed as dist

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import LaunchError, facts
from ddpgrade.kit.expect import expect_type
from ddpgrade.kit.words import brief, listed

_KEEPS = (0.3, 0.3, 0.7)  # the first two show whether each call draws afresh
# Among some 3000 zeros, chance is this far off in fewer than one draw in a billion.
_SHARE_TOLERANCE = 0.06


def _draw(answer: Answer, labels: torch.Tensor, seed: int) -> tuple[list[Any], list[float]]:
    torch.manual_seed(seed + dist.get_rank())
    return [answer(labels.clone(), keep) for keep in _KEEPS], torch.rand(4).tolist()


def _explain_lengths(error: LaunchError) -> Wrong | None:
    if error.kind != "mismatch" or "different shapes" not in error.diagnosis.cause:
        return None
    return Wrong(
        "it sends a tensor whose length depends on the rank's own draw.",
        *facts(error),
        "A receiver needs room of the right size. What has the same size on every rank?",
    )


@exercise(
    hints=[
        "Each rank draws from its own generator. Either one rank draws and tells the others, or "
        "all draw from generators that are in the same state.",
        "The list of indices has a different length on each rank, so it can't be broadcast as a "
        "tensor. But some things in the function have one entry for each label.",
        "Broadcast the random numbers before you compare them with `keep`. Or broadcast a fresh "
        "seed, and give it to a torch.Generator of your own.",
    ],
)
def thin_out(trial: Trial) -> None:
    labels = (trial.randn(4000 + trial.randint(0, 99)) * 0.9).abs().long()
    run = trial.run(_draw, labels, trial.randint(0, 10**6), explain=_explain_lengths)
    draws, afterwards = zip(*run.results, strict=True)
    boxed = any(call.origin == "broadcast_object_list" for call in run.trace[0])
    for keep, by_rank in zip(_KEEPS, zip(*draws, strict=True), strict=True):
        expect_type(by_rank, list, "a list of ints", "A tensor has .tolist().")
        for rank, kept in enumerate(by_rank):
            valid = all(type(index) is int and 0 <= index < len(labels) for index in kept)
            if not valid or kept != sorted(set(kept)):
                raise Wrong(
                    "it must return indices into `labels`, each once and in rising order.",
                    f"Rank {rank} returned {brief(kept)}.",
                )
        _judge_agreement(by_rank, boxed)
        _judge_choice(by_rank[0], labels, keep)
    if draws[0][0] == draws[0][1]:
        raise Wrong(
            "every call keeps the same samples.",
            "Two calls returned the same list, so the other zeros would never be trained on.",
        )
    if len(set(map(tuple, afterwards))) < trial.world_size:
        raise Wrong(
            "it leaves the ranks' global generators in the same state.",
            "Afterwards torch.rand gave them the same numbers, so they would share their dropout "
            "masks and augmentations. torch.manual_seed reaches further than this function.",
        )


def _judge_agreement(by_rank: tuple[list[int], ...], boxed: bool) -> None:
    if all(kept == by_rank[0] for kept in by_rank):
        return
    lengths = [len(kept) for kept in by_rank]
    if len(set(lengths)) == 1:
        raise Wrong(
            "the lists are equally long, but hold different samples.",
            f"Each has {lengths[0]} indices. Nothing would hang, but the sampler's shards would "
            "overlap.",
        )
    unread = "broadcast_object_list changes only the list that it is given. Do you read that list?"
    raise Wrong(
        "the ranks build different datasets.",
        f"They kept {listed(lengths)} samples. Each used its own random numbers.",
        *([unread] if boxed else []),
    )


def _judge_choice(kept: list[int], labels: torch.Tensor, keep: float) -> None:
    chosen = labels[kept]
    if lost := int((labels != 0).sum() - (chosen != 0).sum()):
        raise Wrong("it drops samples whose label isn't 0.", f"{lost} of them are missing.")
    share = float((chosen == 0).sum() / (labels == 0).sum())
    if abs(share - keep) > _SHARE_TOLERANCE:
        raise Wrong(
            "it keeps the wrong share of the zeros.",
            f"With keep={keep}, it kept {share:.0%} of them. One draw should decide, and not a "
            "blend of several.",
        )
