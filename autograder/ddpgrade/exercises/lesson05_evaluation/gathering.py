"""Gathering pieces of different lengths, and putting outputs back in the dataset's order."""

from collections.abc import Sequence
from typing import Any

import torch

from ddpgrade.exercises.lesson05_evaluation.cases import (
    Case,
    Outcome,
    dataset_sizes,
    evaluate_each,
    judge_cases,
    make_case,
    require_eval_mode,
    require_shared_work,
    require_small_batches,
    small_sizes,
)
from ddpgrade.kit import Answer, Trial, Wrong, exercise, mine
from ddpgrade.kit.crashes import LaunchError
from ddpgrade.kit.expect import close, expect_type
from ddpgrade.kit.words import brief, counted, listed

Pieces = list[torch.Tensor]  # by rank


def _gather_each(answer: Answer, cases: Sequence[Pieces]) -> list[Any]:
    return [answer(mine(pieces).clone()) for pieces in cases]


def _explain_room(error: LaunchError) -> Wrong | None:
    if "invalid tensor size" not in error.diagnosis.cause:
        return None
    return Wrong(
        "the tensors in one all_gather have different shapes.",
        *str(error).splitlines(),
        "Room of each rank's own size is not enough. Gloo wants one shape for the tensor that "
        "is sent and for all that receive.",
    )


@exercise(
    hints=[
        "all_gather needs tensors of one shape. What must a rank know about the others before it "
        "can make such a tensor, and again before it can undo that?",
        "Gather twice: first the lengths, which are one number each, and then the rows, padded "
        "to the greatest length.",
        "Make the padded tensor with rows.new_zeros(longest, *rows.shape[1:]), and copy the rows "
        "into its start. After the second all_gather, cut each piece to its rank's length and "
        "join them with torch.cat.",
    ],
)
def gather_rows(trial: Trial) -> None:
    def floats(sizes: Sequence[int], *shape: int) -> Pieces:
        return [trial.randn(size, *shape) for size in sizes]

    width = trial.randint(2, 5)
    with_zeros = floats(trial.uneven_sizes(2), width)
    for piece in with_zeros:
        piece[-1] = 0  # real rows that look like padding
    usual = [
        floats(trial.uneven_sizes(), width),
        with_zeros,
        [(piece * 1000).long() + 2**40 for piece in floats(trial.uneven_sizes())],
        floats([3] * trial.world_size, 2, width),
        floats(trial.uneven_sizes(), width, 2),
    ]
    sparse = [floats([0, *trial.uneven_sizes()[1:]], width), floats([0] * trial.world_size, width)]
    mistake = "it fails when a rank has no rows."
    judge_cases(trial, _gather_each, _judge_rows, usual, sparse, mistake, _explain_room)

    assert trial.last_run is not None
    for call in (call for calls in trial.last_run.trace for call in calls):
        if call.origin and "_object" in call.origin:
            raise Wrong(
                "it pickles the rows.",
                f"Rank {call.rank} called {call.origin}. Here, use collectives on tensors.",
            )


def _judge_rows(pieces: Pieces, results: Sequence[Any]) -> None:
    expect_type(results, torch.Tensor, "one tensor", "torch.cat joins a list of them.")
    joined, lengths = torch.cat(pieces), [len(piece) for piece in pieces]
    for rank, result in enumerate(results):
        seen = (
            f"The ranks hold {listed(lengths)} rows, which make {brief(joined)}. "
            f"Rank {rank} returned {brief(result)}."
        )
        if result.dim() != joined.dim() or result.shape[1:] != joined.shape[1:]:
            raise Wrong("the rows have changed shape.", seen)
        if result.dtype != joined.dtype:
            raise Wrong("the dtype has changed.", seen, "A new tensor is float32 unless you say.")
        if len(result) > len(joined):
            raise Wrong("the padding is still there.", seen)
        if len(result) < len(joined):
            if len(result) == len(joined) - len(pieces) and not pieces[0][-1:].any():
                raise Wrong(
                    "it takes real rows for padding.",
                    seen,
                    "Some real rows are all zeros. Only a length can say where padding begins.",
                )
            if torch.equal(result, pieces[rank]):
                raise Wrong("a rank returns only its own rows.", seen)
            raise Wrong("rows are missing.", seen)
        if not torch.equal(result, joined):
            if sorted(result.tolist()) == sorted(joined.tolist()):
                raise Wrong(
                    "the rows are out of order.", seen, "Rank 0's come first, then rank 1's."
                )
            raise Wrong("the values have changed.", seen, "Did they pass through another dtype?")


@exercise(
    hints=[
        "There are three jobs: compute this rank's outputs, get everyone's, and put each in its "
        "place. What has to travel with an output, for its place to be known?",
        "Its index. Take a shard of the indices, run the model on it in eval mode, and gather "
        "both. With no padding a shard can be empty, and then there is no output to take a shape "
        "from. With padding it can't, and a repeat only overwrites its original.",
        "Take indices = list(DistributedSampler(dataset, shuffle=False)) as the loader's sampler, "
        "and torch.cat the outputs. Gather the outputs and torch.tensor(indices). Make a tensor "
        "with len(dataset) rows, and assign the gathered outputs at the gathered indices.",
    ],
)
def predict_in_order(trial: Trial) -> None:
    usual = [
        make_case(trial, size, batch_size)
        for size, batch_size in zip(dataset_sizes(trial), (4, 1, 50), strict=True)
    ]
    small = [make_case(trial, size, 4) for size in small_sizes(trial)]
    mistake = "it fails when there are fewer samples than ranks."
    judge_cases(trial, evaluate_each, _judge_outputs, usual, small, mistake)


def _judge_outputs(case: Case, outcomes: Sequence[Outcome]) -> None:
    results = [outcome.result for outcome in outcomes]
    expect_type(results, torch.Tensor, "one tensor", "It has a row for each sample.")
    require_eval_mode(outcomes)
    for rank, result in enumerate(results):
        if not close(result, case.outputs):
            raise _wrong_outputs(case, len(results), rank, result)
    require_shared_work(case, outcomes)
    require_small_batches(case, outcomes)


def _wrong_outputs(case: Case, world_size: int, rank: int, result: torch.Tensor) -> Wrong:
    expected, given = case.outputs, case.describe(world_size)
    seen = f"{given}, one process gets {brief(expected)}. Rank {rank} returned {brief(result)}."
    if result.dim() != expected.dim() or result.shape[1:] != expected.shape[1:]:
        return Wrong("a row must be the model's whole output for one sample.", seen)
    samples = [
        next((index for index, output in enumerate(expected) if close(row, output)), None)
        for row in result
    ]
    order = f"Its rows belong to samples {', '.join(map(str, samples[:12]))}"
    order += ", ..." if len(samples) > 12 else "."
    if len(result) > len(expected):
        extra = counted(len(result) - len(expected), "row")
        return Wrong("the padding is still there.", seen, f"That is {extra} too many.")
    if None in samples:
        return Wrong(
            "some rows are not the model's outputs.",
            f"{given}, row {samples.index(None)} of rank {rank}'s result is no sample's output.",
            "Was it never filled in, added to its repeat, or changed after the model?",
        )
    if len(result) < len(expected):
        return Wrong("outputs are missing.", seen, order)
    if lost := sorted(set(range(len(expected))) - set(samples)):
        return Wrong(
            "it cuts off real outputs and keeps padding.",
            f"{given}, rank {rank}'s result has no row for sample {lost[0]}.",
            order,
            "Once the shards are joined, is all the padding at the end?",
        )
    return Wrong(
        "the outputs are not in the dataset's order.",
        f"{given}, rank {rank} returned every output once.",
        order,
    )
