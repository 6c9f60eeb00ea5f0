"""`order_1f1b`: forward passes as early as a stage's limit allows."""

from ddpgrade.kit import PerRank, Trial, Wrong, exercise
from ddpgrade.kit.expect import expect


@exercise(
    hints=[
        "Look at the four orders above. Each has three parts: filling, alternating and draining. "
        "How long is the first part on stage 0, and on stage 3?",
        "The limit is `stages - stage`. A stage begins with that many forward passes, unless there "
        "are fewer micro-batches. Each later one comes straight after a backward pass.",
        'With `n` the smaller of the limit and `count`, start with `"F" * n`. Add `"BF"` for each '
        "micro-batch that is left, and then the missing backward passes.",
    ],
)
def order_1f1b(trial: Trial) -> None:
    sizes = [(trial.world_size, trial.world_size + trial.randint(2, 9)), (trial.world_size, 1)]
    sizes += [
        (trial.world_size + trial.randint(3, 6), count) for count in (trial.randint(2, 3), 12)
    ]
    sizes += [(trial.world_size, trial.world_size)]
    cases = [(PerRank(trial.ranks), stages, count) for stages, count in sizes]
    for (stages, count), orders in zip(sizes, trial.call_each(cases, returns=str), strict=True):
        for stage, order in enumerate(orders):
            seen = f"For stage {stage} of {stages}, and a count of {count}, it gave {order[:80]!r}."
            _judge(order, stages - stage, count, seen)


def _judge(order: str, limit: int, count: int, seen: str) -> None:
    expect(set(order) <= {"F", "B"}, "an order has only the letters F and B.", seen)
    expect(order.count("F") == count, "it needs one forward pass for each micro-batch.", seen)
    expect(order.count("B") == count, "it needs one backward pass for each micro-batch.", seen)
    for place, letter in enumerate(order):
        begun = order[:place].count("F")
        in_flight = 2 * begun - place
        if letter == "F" and in_flight == limit:
            raise Wrong("too many micro-batches are in flight.", seen, f"The limit is {limit}.")
        if letter == "B" and begun < count and in_flight < limit:
            why = f"With fewer than {limit} in flight, it only waits for a gradient."
            raise Wrong("a backward pass comes while a forward pass is allowed.", seen, why)
