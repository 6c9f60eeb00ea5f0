"""`plan_layouts`: every possible layout of a job, with the time of its step."""

from itertools import product
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect
from ddpgrade.kit.words import brief

Job = SimpleNamespace


class Layout(NamedTuple):
    replicas: int
    stages: int
    tensor: int

    def broken_rule(self, job: Job) -> str:
        rules = {
            "it lists a layout that doesn't use exactly all the GPUs.": (
                self.replicas * self.stages * self.tensor != job.gpus
            ),
            "it lists a layout whose replicas can't share the micro-batches.": (
                job.microbatches % self.replicas
            ),
            "it lists a layout whose stages can't share the blocks.": job.blocks % self.stages,
            "it lists a layout that splits a head.": job.heads % self.tensor,
            "it lists a layout whose tensor parallel groups don't fit the nodes.": (
                job.gpus_per_node % self.tensor
            ),
        }
        return next((rule for rule, broken in rules.items() if broken), "")

    def needs(self, job: Job) -> tuple[float, int, float]:
        """The bytes for a GPU's weights, the micro-batches in flight, and the bytes for each."""
        in_flight = len(range(job.microbatches // self.replicas)[: self.stages])
        part = self.replicas / job.gpus
        return 16 * job.weights * part, in_flight, job.activations * part

    def bytes(self, job: Job) -> float:
        weights, in_flight, each = self.needs(job)
        return weights + in_flight * each

    def seconds(self, job: Job) -> tuple[float, float, float]:
        """A step's working time, its bubble and its all-reduce."""
        work = job.microbatches * (job.seconds + (self.tensor - 1) * job.traffic) / job.gpus
        bubble = work * self.replicas / job.microbatches * (self.stages - 1)
        return work, bubble, 4 * job.weights * (self.replicas - 1) / job.gpus / job.bandwidth


@exercise(
    hints=[
        "Loop over all `stages` and `tensor` from 1 to `job.gpus`. `replicas` follows from them. "
        "Skip a layout as soon as it breaks a rule.",
        "A replica has `count = job.microbatches // replicas` micro-batches. How many of them are "
        "in flight on the first stage? And how many slots does the pipeline take for them?",
        "In flight are `min(stages, count)`. A step is `(count + stages - 1) * slot`, plus the "
        "all-reduce of `2 * job.weights * part` bytes.",
    ],
)
def plan_layouts(trial: Trial) -> None:
    jobs = [
        _job(trial, 48, 6, 24, 12, 24),
        _job(trial, 32, 8, 16, 12, 8),
        _job(trial, 8, 4, 6, 4, 40),
    ]
    jobs += [_job(trial, 1, 1, 4, 4, 3)]
    # Each job comes with plenty of memory, and with just enough or too little for some layouts.
    cases = []
    for job in jobs:
        needs = sorted({layout.bytes(job) for layout in _shapes(job)})
        limits = [need * factor for need in needs for factor in (0.999, 1.001)]
        if job.gpus == 8:  # dividing by a power of two is exact, so a layout can fit to the byte
            limits += needs
        cases += [Job(**vars(job), memory=limit) for limit in (100 * needs[-1], *limits)]
    for job, results in zip(
        cases, trial.call_each([(j,) for j in cases], returns=dict), strict=True
    ):
        for plans in results:
            _judge(job, plans)


def _job(trial: Trial, gpus: int, per_node: int, blocks: int, heads: int, count: int) -> Job:
    return Job(
        gpus=gpus,
        gpus_per_node=per_node,
        blocks=blocks,
        heads=heads,
        microbatches=count,
        weights=trial.randint(2, 9) * 1e9,
        activations=trial.randint(11, 29) * 1e9,
        bandwidth=trial.randint(11, 29) * 1e9,
        seconds=trial.randint(30, 90) / 100,
        traffic=trial.randint(5, 20) / 100,
    )


def _shapes(job: Job) -> list[Layout]:
    """The layouts that are possible with any amount of memory."""
    divisors = [n for n in range(1, job.gpus + 1) if job.gpus % n == 0]
    layouts = map(Layout._make, product(divisors, repeat=3))
    return [layout for layout in layouts if not layout.broken_rule(job)]


def _judge(job: Job, plans: dict[Any, Any]) -> None:
    given = "The job had " + ", ".join(f"{name}={value:.4g}" for name, value in vars(job).items())
    for key, seconds in plans.items():
        is_layout = isinstance(key, tuple) and len(key) == 3
        is_layout = is_layout and all(n in range(1, 10**4) for n in key)
        seen = f"It has {brief(key)}: {brief(seconds)}."
        expect(is_layout, "each key must be three whole numbers, from 1 up.", seen)
        expect(isinstance(seconds, Real), "each value must be a number of seconds.", seen)
        if rule := Layout(*map(int, key)).broken_rule(job):
            raise Wrong(rule, f"{given}.", seen, "A key is (replicas, stages, tensor).")
    for layout in _shapes(job):
        seen = f"{given}. In {tuple(layout)}, a GPU needs {layout.bytes(job):.4g} bytes."
        weights, in_flight, each = layout.needs(job)
        ask = (
            f"That is {weights:.4g} for its weights, and {in_flight} in flight of {each:.4g} each."
        )
        if layout.bytes(job) > job.memory:
            expect(layout not in plans, "it lists a layout that doesn't fit in memory.", seen, ask)
            continue
        ask = ask if job.memory < 2 * layout.bytes(job) else "Do the loops reach every size?"
        expect(layout in plans, "it leaves out a possible layout.", seen, ask)
        _judge_time(job, layout, plans[layout], given)


def _judge_time(job: Job, layout: Layout, got: float, given: str) -> None:
    work, bubble, all_reduce = layout.seconds(job)
    if close(got, wanted := work + bubble + all_reduce):
        return
    seen = f"{given}. For {tuple(layout)} it gives {got:.4g} s, and not {wanted:.4g}."
    misses = {
        "it leaves out the bubble.": work + all_reduce,
        "it leaves out the all-reduce of the gradients.": work + bubble,
        "it gives every replica all the micro-batches.": wanted + work * (layout.replicas - 1),
        "its pipeline takes one slot too many.": wanted + work * layout.replicas / job.microbatches,
        "it all-reduces the whole model's gradients, and not a GPU's part.": (
            work + bubble + all_reduce * layout.stages * layout.tensor
        ),
    }
    for mistake, value in misses.items():
        expect(not close(got, value), mistake, seen)
    parts = f"{work:.4g} s of work, {bubble:.4g} of bubble and {all_reduce:.4g} of all-reduce"
    raise Wrong("the time of a step is wrong.", seen, f"That is {parts}.")
