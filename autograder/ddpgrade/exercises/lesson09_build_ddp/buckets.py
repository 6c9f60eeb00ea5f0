"""Grouping gradients into buckets. The properties checked here leave room for only one plan."""

from itertools import pairwise
from typing import Any

from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import expect
from ddpgrade.kit.words import brief


@exercise(
    hints=[
        "Go through the sizes once. For each, decide: does it join the current bucket, or start a "
        "new one?",
        "Keep the current bucket's total. Decide before you add: would this size take it over the "
        "cap? Reaching the cap exactly is fine.",
        "If there is no bucket yet, or `total + size > cap`, append a new empty bucket and set "
        "the total to 0. Then, in either case, add the index to the last bucket.",
    ],
)
def plan_buckets(trial: Trial) -> None:
    unit = 4 * trial.randint(2, 6)
    patterns = [[4, 4, 4, 4, 4], [6, 4, 3, 7, 1], [15, 2, 3, 12, 11, 1], [7, 8, 2, 1], [3], []]
    patterns.append([trial.randint(1, 12) for _ in range(30)])
    cases = [([unit * size for size in sizes], 10 * unit) for sizes in patterns]
    cases.append(([unit, 1, unit - 1, 1, unit + 1, 1], unit))  # a single byte decides
    for (sizes, cap), plans in zip(cases, trial.call_each(cases), strict=True):
        for plan in plans:
            _judge_plan(sizes, cap, plan)


def _judge_plan(sizes: list[int], cap: int, plan: Any) -> None:
    call = f"plan_buckets({sizes}, {cap})"
    if not isinstance(plan, list | tuple) or not all(
        isinstance(bucket, list | tuple | range) and all(isinstance(i, int) for i in bucket)
        for bucket in plan
    ):
        raise Wrong("it must return a list of lists of indices.", f"{call} gave {brief(plan)}.")
    seen = f"{call} gave {plan}."
    indices, wanted = [index for bucket in plan for index in bucket], list(range(len(sizes)))
    expect(all(plan), "a bucket is empty.", seen, "No gradient would ever fill it.")
    expect(not indices or indices != sizes, "the buckets hold sizes, not indices.", seen)
    if sorted(indices) != wanted:
        advice = "What happens to the bucket that is still open when the loop ends?"
        cut_short = indices == wanted[: len(indices)]
        raise Wrong("not every index appears exactly once.", seen, advice if cut_short else "")
    advice = "A bucket waits for its slowest gradient, so only neighbours belong together."
    expect(indices == wanted, "the order has changed.", seen, advice)
    for bucket in plan:
        if len(bucket) > 1 and (total := sum(sizes[index] for index in bucket)) > cap:
            raise Wrong("a bucket is over the cap.", seen, f"{bucket} holds {total} bytes.")
    for bucket, following in pairwise(plan):
        total = sum(sizes[index] for index in (*bucket, following[0]))
        room = f"With index {following[0]}, {bucket} would hold {total} bytes."
        expect(total > cap, "a bucket is closed while the next gradient still fits.", seen, room)
