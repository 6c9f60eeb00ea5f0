"""The four wrappers. They owe the same numbers, and differ in the rules for their traffic."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ddpgrade.exercises.lesson09_build_ddp import traffic, values
from ddpgrade.exercises.lesson09_build_ddp.task import Step, Task, local_gradients, make_task
from ddpgrade.exercises.lesson09_build_ddp.training import train
from ddpgrade.kit import Trial, Wrong, exercise

_ASYNCHRONOUS = (
    traffic.starts_in_backward,
    traffic.waits_only_in_finish,
    traffic.sends_each_gradient_once,
    traffic.waits_before_use,
)


def _judge(
    trial: Trial, task: Task, rules: Sequence[Callable[[traffic.Traffic], None]], *args: Any
) -> None:
    reports = train(trial, task, *args)
    values.require_rank_0s_state(task, reports)
    values.require_delegation(task, reports)
    for step, local in enumerate(local_gradients(task), 1):
        try:
            for rule in rules:
                for rank, report in enumerate(reports):
                    rule(traffic.Traffic(task, report, rank, step))
            values.require_mean_gradients(reports, step, local)
        except Wrong as wrong:
            if step == 1 or task.steps[step - 1].after_error:
                raise
            advice = "The first step was right. What does a step leave behind, or use up?"
            raise Wrong(wrong.mistake, *wrong.evidence, advice) from None


@exercise(
    hints=[
        "There are three jobs: a broadcast in the constructor, a forward that only passes things "
        "on, and lesson 2's average_gradients. Which tensors does parameters() leave out?",
        "Broadcast every parameter, frozen or not, and every buffer. A frozen parameter's .grad "
        "is None, so skip it when you average.",
        "Loop over [*module.parameters(), *module.buffers()], and broadcast each one's .detach() "
        "from rank 0. forward hands *args and **kwargs to self.module. To finish, all_reduce "
        "each .grad, and divide it in place by the world size.",
    ],
)
def naive_ddp(trial: Trial) -> None:
    rules = [traffic.quiet_until_finish, traffic.sends_in_finish, traffic.waits_before_use]
    _judge(trial, make_task(trial), rules)


@exercise(
    hints=[
        "Cut the naive loop's body in two. What can begin as soon as one gradient exists, and "
        "what has to come after its result has arrived?",
        "Register on_gradient once, in the constructor, on each parameter that requires a "
        "gradient. It starts an all_reduce with async_op=True, and only stores the handle.",
        "Keep a list of (handle, gradient) pairs. To finish, wait for each handle and then divide "
        "its gradient by the world size. Empty the list, or the next step will divide again.",
    ],
)
def overlap_ddp(trial: Trial) -> None:
    _judge(trial, make_task(trial), [*_ASYNCHRONOUS, traffic.starts_early])


@exercise(
    hints=[
        "Plan once, in the constructor, from the .nbytes of the parameters that require a "
        "gradient, last one first. What must a hook know to tell that its bucket is full?",
        "It must know its bucket, and how many of that bucket's gradients have come in this "
        "step. They may come in any order, so count them. A dict can have parameters as keys.",
        "When the count reaches the bucket's length, set it back to 0, torch.cat the flattened "
        "gradients and start the all_reduce. Store the handle, the flat tensor and the bucket. "
        "To finish: wait, divide, split, and copy_ each piece into its .grad.",
    ],
)
def bucket_ddp(trial: Trial) -> None:
    task = make_task(trial)
    sizes = [gradient.nbytes for gradient in task.gradients]
    # Room for several gradients, though not for the largest; and then room for them all.
    small, large = max(sizes) * 3 // 4, sum(sizes) + 4 * trial.randint(0, 9)
    fills_small, fills_large = (partial(traffic.fills_buckets, cap=cap) for cap in (small, large))
    sends_full = partial(traffic.sends_full_buckets, cap=small)
    _judge(trial, task, [*_ASYNCHRONOUS, fills_small, traffic.starts_early, sends_full], small)
    _judge(trial, task, [*_ASYNCHRONOUS, fills_large], large)


@exercise(
    hints=[
        "Autograd already adds each pass's gradients to .grad. What is left for the wrapper to "
        "do inside the block?",
        "Nothing, not even counting. Keep a flag that no_sync() clears and sets again, and let "
        "on_gradient call super().on_gradient(parameter) only while it is set.",
        "In no_sync(): clear the flag, then `try: yield`, and set the flag again under `finally`.",
    ],
)
def no_sync_ddp(trial: Trial) -> None:
    steps = [Step((trial.randint(2, 3), 1)), Step(), Step((1,)), Step(after_error=True)]
    rules = [traffic.quiet_in_no_sync, traffic.resumes_after_no_sync, *_ASYNCHRONOUS]
    _judge(trial, make_task(trial, steps), rules)
