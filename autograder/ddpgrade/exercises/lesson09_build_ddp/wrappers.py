"""The four wrappers. All must give one process's numbers; each has its own rules for traffic."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ddpgrade.exercises.lesson09_build_ddp.traffic import Traffic
from ddpgrade.exercises.lesson09_build_ddp.training import (
    GAIN,
    LEARNING_RATE,
    Arguments,
    AwkwardModel,
    Named,
    StepPlan,
    WrapperLog,
    WrapperWorkload,
    loss_of,
    state_of,
    train,
)
from ddpgrade.kit import Trial, Wrong, exercise
from ddpgrade.kit.expect import close, expect, factor_between
from ddpgrade.kit.training import flat
from ddpgrade.kit.words import brief, listed

Rule = Callable[[Traffic], None]

_ASYNCHRONOUS = (
    Traffic.starts_in_backward,
    Traffic.waits_only_in_finish,
    Traffic.sends_each_gradient_once,
    Traffic.waits_before_use,
)


@exercise(
    hints=[
        "There are three jobs: a broadcast in the constructor, a `forward` that only calls the "
        "module, and lesson 2's `average_gradients`. Which tensors does `parameters()` leave out?",
        "Broadcast every parameter, frozen or not, and every buffer. A frozen parameter's `.grad` "
        "is `None`, so skip it when you average.",
        "Loop over `[*module.parameters(), *module.buffers()]`, and broadcast each one's "
        "`.detach()` from rank 0. `forward` hands `*args` and `**kwargs` to `self.module`. To "
        "finish, `all_reduce` each `.grad`, and divide it in place by the world size.",
    ],
)
def naive_ddp(trial: Trial) -> None:
    rules = [Traffic.quiet_until_finish, Traffic.sends_in_finish, Traffic.waits_before_use]
    _judge(trial, WrapperWorkload(trial), rules)


@exercise(
    hints=[
        "Cut the naive loop's body in two. What can begin as soon as one gradient exists, and "
        "what has to come after its result has arrived?",
        "Register `on_gradient` once, in the constructor, on each parameter that requires a "
        "gradient. It starts an `all_reduce` with `async_op=True`, and only stores the handle.",
        "Keep a list of `(handle, gradient)` pairs. To finish, wait for each handle and then "
        "divide its gradient by the world size. Empty the list, or the next step will divide "
        "again.",
    ],
)
def overlap_ddp(trial: Trial) -> None:
    rules = [*_ASYNCHRONOUS, Traffic.starts_early, Traffic.holds_no_gradient_back]
    _judge(trial, WrapperWorkload(trial), rules)


@exercise(
    hints=[
        "Plan once, in the constructor, from the `.nbytes` of the parameters that require a "
        "gradient, last one first. What must a hook know to tell that its bucket is full?",
        "It must know its bucket, and how many of that bucket's gradients have come in this step. "
        "They may come in any order, so count them. A dict can have parameters as keys.",
        "When the count reaches the bucket's length, set it back to 0, `torch.cat` the flattened "
        "gradients and start the `all_reduce`. Store the handle, the flat tensor and the bucket. "
        "To finish: wait, divide, `split`, and `copy_` each piece into its `.grad`.",
    ],
)
def bucket_ddp(trial: Trial) -> None:
    workload = WrapperWorkload(trial)
    # Room for just two of the four square layers, and so not for the head's weight. In whichever
    # order the layers are taken, that makes four buckets at most. Then room for just all.
    small = 2 * sum(parameter.nbytes for parameter in workload.models[0].first.parameters())
    large = sum(workload.gradient_bytes)
    fills_small = partial(Traffic.fills_buckets, cap=small, enough=4)
    fills_large = partial(Traffic.fills_buckets, cap=large, enough=1)
    timely = (Traffic.starts_early, Traffic.sends_full_buckets)
    _judge(trial, workload, [*_ASYNCHRONOUS, fills_small, *timely], small)
    _judge(trial, workload, [*_ASYNCHRONOUS, fills_large], large)


@exercise(
    hints=[
        "Autograd already adds each pass's gradients to `.grad`. What is left for the wrapper to "
        "do inside the block?",
        "Inside the block the hook should do nothing, not even count. Keep a flag that "
        "`no_sync()` clears and sets again, and let `on_gradient` call "
        "`super().on_gradient(parameter)` only while it is set.",
        "In `no_sync()`: clear the flag, then `try: yield`, and set the flag again under "
        "`finally`.",
    ],
)
def no_sync_ddp(trial: Trial) -> None:
    two_blocks = StepPlan((trial.randint(2, 3), 1))
    steps = [two_blocks, StepPlan(), StepPlan((1,)), StepPlan(after_error=True)]
    rules = [Traffic.quiet_in_no_sync, Traffic.resumes_after_no_sync, *_ASYNCHRONOUS]
    _judge(trial, WrapperWorkload(trial, steps), rules)


def _judge(trial: Trial, workload: WrapperWorkload, rules: Sequence[Rule], *args: Any) -> None:
    try:
        _judge_logs(train(trial, workload, *args), workload, rules)
    except Wrong as wrong:
        if workload.dtype == torch.float32 or wrong.kind == "unwritten":
            raise
        raise wrong.amended(after=["The model's parameters were float64 here."]) from None


def _judge_logs(logs: list[WrapperLog], workload: WrapperWorkload, rules: Sequence[Rule]) -> None:
    model = copy.deepcopy(workload.models[0])
    for rank, log in enumerate(logs):
        _judge_start(rank, log, model)
    for rank, log in enumerate(logs):
        _judge_forward(rank, log, model, workload.batches[0][rank][0])
    for step, batches in enumerate(workload.batches, 1):
        local = [[_gradients(model, batch) for batch in passes] for passes in batches]
        try:
            for rule in rules:
                for rank, log in enumerate(logs):
                    rule(Traffic(workload, log, rank, step, local[rank][-1]))
            for rank, log in enumerate(logs):
                _judge_gradients(rank, step, log.gradients[step - 1], local)
        except Wrong as wrong:
            if step == 1 or workload.steps[step - 1].after_error:
                raise
            advice = "The first step was right. What does a step leave behind, or use up?"
            raise wrong.amended(after=[advice]) from None
        for name, mean in _mean_over_ranks(local).items():
            model.get_parameter(name).data -= LEARNING_RATE * mean


def _judge_start(rank: int, log: WrapperLog, model: AwkwardModel) -> None:
    wanted = state_of(model)
    if "tied.weight" in log.start:
        why = "Two layers share one parameter, and must still share it after wrapping."
        raise Wrong("the constructor unties the weights.", why)
    for name, tensor in wanted.items():
        seen = f"After wrapping, rank {rank}'s {name} is {brief(log.start.get(name))}."
        same = name in log.start and log.start[name].dtype == tensor.dtype
        expect(same, "the constructor removes a tensor, or changes its dtype.", seen)
    unequal = [name for name, tensor in wanted.items() if not torch.equal(log.start[name], tensor)]
    if not unequal:
        return
    if rank == 0:
        seen = f"Wrapping changes its {listed(unequal)}. They are the ones to copy, exactly."
        raise Wrong("rank 0's own values are overwritten.", seen)
    buffers = {name for name, _ in model.named_buffers()}
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    differs = f"After wrapping, rank {rank} differs from rank 0 in"
    seen = f"{differs} {listed(unequal)}."
    if set(unequal) == buffers - model.state_dict().keys():
        advice = "state_dict() leaves out a buffer that was registered with persistent=False."
        raise Wrong("a buffer that isn't persistent is not copied.", seen, advice)
    if set(unequal) == buffers:
        raise Wrong("the buffers are not copied.", seen, "parameters() leaves them out.")
    expect(not set(unequal) <= buffers, "some buffers differ from rank 0's.", seen)
    if frozen <= set(unequal) <= frozen | buffers:
        advice = "They get no gradient, but they still shape every output."
        raise Wrong("the frozen parameters are not copied.", seen, advice)
    if any(t.started.step == 0 and t.waited != t.started for t in log.transfers):
        advice = "The values aren't there until the handle's wait() has returned."
        raise Wrong("the constructor doesn't wait for its broadcasts.", advice)
    seen = f"{differs} {len(unequal)} of {len(wanted)} tensors."
    why = "Equal gradients keep replicas equal only if they start equal."
    raise Wrong("the replicas don't start from rank 0's weights.", seen, why)


@torch.no_grad()
def _judge_forward(rank: int, log: WrapperLog, model: AwkwardModel, batch: Arguments) -> None:
    if close(log.first_outputs, model(*batch, gain=GAIN)):
        return
    if close(log.first_outputs, model(*batch)):
        seen = f"wrapper(inputs, offset, gain={GAIN}) gave what the module gives without `gain`."
        raise Wrong("forward drops keyword arguments.", seen)
    seen = f"On rank {rank}, the wrapper and the module differ on the same arguments."
    raise Wrong("forward doesn't return the module's result.", seen)


def _judge_gradients(rank: int, step: int, got: Named, local: list[list[Named]]) -> None:
    """`local` holds this step's gradients by rank and pass, before any communication."""

    def unlike(wanted: Named) -> list[str]:
        return [name for name in wanted if not close(got[name], wanted[name])]

    def factor_of(wanted: Named) -> float | None:
        return factor_between(flat(got[name] for name in wanted), flat(wanted.values()), 1e-4)

    ranks, mean = len(local), _mean_over_ranks(local)
    where = f"In step {step}, on rank {rank} of {ranks},"
    if extra := [name for name in got if name not in mean]:
        raise Wrong("frozen parameters get a gradient.", f"{where} {extra[0]} has one.")
    if missing := [name for name in mean if name not in got]:
        raise Wrong("a gradient is missing.", f"{where} the .grad of {missing[0]} is None.")
    if not (wrong := unlike(mean)):
        doubles = [name for name in mean if mean[name].dtype == torch.float64]
        if rounded := [name for name in doubles if not close(got[name], mean[name], 1e-10)]:
            seen = f"{where} only the first digits of the gradient of {rounded[0]} are right."
            raise Wrong("the gradients lose digits.", seen, "Do they pass through another dtype?")
        return
    if factor := factor_of(mean):
        seen = f"{where} the gradients are {ranks} times the mean. all_reduce adds."
        expect(not close(factor, ranks, 1e-3), "the gradients are the sum, not the mean.", seen)
        seen = f"{where} they are the ranks' sum divided by {ranks / factor:.3g}."
        raise Wrong("the gradients are divided by the wrong number.", seen)
    if factor_of(_mean_over_ranks([local[rank]])) is not None:
        raise Wrong(
            "a rank keeps its own gradients.",
            f"{where} .grad holds nothing of the other ranks'.",
            "Does the result get back into .grad, and only after the wait? A copy, such as "
            "torch.cat makes, is not .grad.",
        )
    if len(local[rank]) > 1 and not unlike(_mean_over_ranks([passes[-1:] for passes in local])):
        seen = f"{where} the gradients are the mean of the last pass alone. Send all of .grad."
        raise Wrong("the passes under no_sync() are lost.", seen)
    which = "all gradients" if len(wrong) == len(mean) else f"the gradients of {listed(wrong)}"
    raise Wrong("the gradients are not the mean over the ranks.", f"{where} {which} are wrong.")


@torch.enable_grad()
def _gradients(model: AwkwardModel, batch: Arguments) -> Named:
    model.zero_grad()
    loss_of(model(*batch, gain=GAIN)).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def _mean_over_ranks(by_rank: list[list[Named]]) -> Named:
    """The mean of each rank's sum over its passes."""
    every = [one for passes in by_rank for one in passes]
    return {name: torch.stack([g[name] for g in every]).sum(0) / len(by_rank) for name in every[0]}
