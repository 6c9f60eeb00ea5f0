"""Statistics of all ranks' values, from totals that add up."""

import torch

from ddpgrade.checking.evidence import brief, briefly, close, facts, require_type
from ddpgrade.checking.exercise import exercise
from ddpgrade.checking.trial import Trial
from ddpgrade.checking.verdict import Wrong
from ddpgrade.exercises.process_groups import LESSON
from ddpgrade.exercises.process_groups.probes import call_on_own, explain_none
from ddplab import LaunchError
from ddplab.analysis.words import listed


def _explain_totals(error: LaunchError) -> Wrong | None:
    if error.kind != "mismatch" or "different shapes" not in error.diagnosis.cause:
        return explain_none(error)
    return Wrong(
        "it sends a tensor whose size depends on the rank's share.",
        *facts(error),
        "The ranks don't need each other's values. Which totals could each work out first, that "
        "have the same size however many values it holds?",
    )


@exercise(
    "global_mean",
    LESSON,
    hints=[
        "A mean is a total divided by a count. Which of the two can simply be added over ranks?",
        "Both can. Each rank knows its own sum and its own number of values.",
        "Put the two in tensors (or in one), all_reduce, divide, and finish with .item().",
    ],
)
def global_mean(trial: Trial) -> None:
    sizes = trial.uneven_sizes(2)
    shards = [trial.randn(size) + size for size in sizes]
    means = trial.run(call_on_own, shards, explain=_explain_totals).results
    require_type(means, float, "a float", "A one-element tensor gives up its number to .item().")
    everything = torch.cat(shards)
    expected = everything.mean().item()
    if all(close(mean, expected) for mean in means):
        return
    local = [shard.mean().item() for shard in shards]
    holding = f"{trial.world_size} ranks holding {listed(sizes)} values"
    truth = f"the mean of all {len(everything)} is {brief(expected)}"
    seen = f"{holding} returned {briefly(means)}; {truth}."
    if close(means, local):
        raise Wrong("each rank returns the mean of its own values.", seen, "The ranks must talk.")
    if any(close(mean, expected) for mean in means):
        raise Wrong("only some ranks get the mean.", seen, "Which collective informs them all?")
    if not all(close(mean, means[0]) for mean in means):
        raise Wrong("the ranks disagree.", seen, "Is some part of the formula still local?")
    guesses = {
        sum(local) / len(local): "is the mean of the local means. What should a rank with more "
        "values count for?",
        sum(local): "is the sum of the local means. all_reduce adds; it doesn't average.",
        everything.sum().item() / len(shards): "is the total over the number of ranks. What does "
        "a mean divide by?",
    }
    raise Wrong(
        "the ranks agree, but on the wrong number.",
        f"{holding} returned {brief(means[0])}; {truth}.",
        *(f"{brief(means[0])} {text}" for value, text in guesses.items() if close(means[0], value)),
    )


@exercise(
    "standardize",
    LESSON,
    hints=[
        "The variance is the mean of the squares minus the square of the mean. Which three "
        "totals would give you both means?",
        "The column sums, the column sums of squares and the number of rows all add up over "
        "ranks. all_reduce adds position by position, and doesn't care what the positions mean.",
        "torch.cat the three into one tensor of 2 * columns + 1 numbers, all_reduce it, and "
        "slice it apart again.",
    ],
)
def standardize(trial: Trial) -> None:
    columns = trial.randint(3, 6)
    sizes = trial.uneven_sizes(4)
    scale = torch.linspace(1, 3, columns)
    shards = [(trial.randn(size, columns) + size / 8) * scale for size in sizes]
    run = trial.run(call_on_own, shards, explain=_explain_totals)
    require_type(run.results, torch.Tensor, "a tensor")
    for rank, (result, shard) in enumerate(zip(run.results, shards, strict=True)):
        if result.shape != shard.shape:
            raise Wrong(
                "each rank must return its own rows.",
                f"Rank {rank} was given shape {list(shard.shape)} and returned {brief(result)}.",
            )
    _judge_columns(torch.cat(run.results).double(), run.results)
    everything = torch.cat(shards)
    oracle = torch.nn.functional.batch_norm(everything, None, None, training=True, eps=1e-12)
    if not close(torch.cat(run.results), oracle, 1e-3):
        raise Wrong(
            "the columns have mean 0 and deviation 1, but the values are not the right ones.",
            "Every rank must shift and scale by the same numbers, and keep its rows in order.",
        )
    for rank, calls in enumerate(run.trace):
        if len(calls) > 1:
            pickled = any("_object" in (call.origin or "") for call in calls)
            raise Wrong(
                f"the numbers are right, but it takes {len(calls)} collectives.",
                f"Rank {rank} made: {', '.join(call.op for call in calls)}. One is enough.",
                *["An _object call is two collectives: the sizes, then the bytes."] * pickled,
            )


def _judge_columns(joined: torch.Tensor, results: list[torch.Tensor]) -> None:
    means, deviations = joined.mean(0), joined.std(0, correction=0)
    seen = (
        f"Over all {len(joined)} rows, the results' columns have means {briefly(means.tolist())}, "
        f"and deviations {briefly(deviations.tolist())}."
    )
    if len(results) > 1 and all(rows.double().mean(0).abs().max() < 1e-3 for rows in results):
        raise Wrong(
            "each rank uses its own mean.",
            "Every rank's result is centred on 0 by itself, though their rows differ.",
        )
    if not means.abs().max() < 1e-3:
        raise Wrong("the columns aren't centred on 0.", seen)
    if close(joined.std(0), torch.ones_like(means), 1e-3):
        raise Wrong("the variance is divided by n - 1.", seen, "The exercise asks for n.")
    if not close(deviations, torch.ones_like(means), 1e-3):
        raise Wrong("the columns are centred, but their deviation isn't 1.", seen)
