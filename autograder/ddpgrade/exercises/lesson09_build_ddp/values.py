"""The numbers that every wrapper must get right: its start, its outputs and its gradients."""

import torch

from ddpgrade.exercises.lesson09_build_ddp.task import GAIN, Named, Task, mean_over_ranks, state_of
from ddpgrade.exercises.lesson09_build_ddp.training import Report
from ddpgrade.kit import Wrong
from ddpgrade.kit.expect import close, factor_between
from ddpgrade.kit.training import flat
from ddpgrade.kit.words import listed


def require_rank_0s_state(task: Task, reports: list[Report]) -> None:
    wanted = state_of(task.models[0])
    buffers = {name for name, _ in task.models[0].named_buffers()}
    frozen = {name for name, p in task.models[0].named_parameters() if not p.requires_grad}
    for rank, report in enumerate(reports):
        unequal = [name for name, t in wanted.items() if not torch.equal(report.start[name], t)]
        if not unequal:
            continue
        seen = f"After wrapping, rank {rank} differs from rank 0 in {listed(unequal)}."
        if rank == 0:
            raise Wrong("rank 0's own values are overwritten.", "They are the ones to copy.")
        if set(unequal) <= buffers:
            raise Wrong("the buffers are not copied.", seen, "parameters() leaves them out.")
        if set(unequal) <= frozen | buffers:
            advice = "They get no gradient, but they still shape every output."
            raise Wrong("the frozen parameters are not copied.", seen, advice)
        if any(t.started.step == 0 and t.waited != t.started for t in report.transfers):
            advice = "The values aren't there until the handle's wait() has returned."
            raise Wrong("the constructor doesn't wait for its broadcasts.", advice)
        raise Wrong(
            "the replicas don't start from rank 0's weights.",
            f"After wrapping, rank {rank} differs from rank 0 in {len(unequal)} of {len(wanted)} "
            "tensors. Equal gradients keep replicas equal only if they start equal.",
        )


@torch.no_grad()
def require_delegation(task: Task, reports: list[Report]) -> None:
    for rank, report in enumerate(reports):
        batch = task.batches[0][rank][0]
        if close(report.first_outputs, task.models[0](*batch, gain=GAIN)):
            continue
        if close(report.first_outputs, task.models[0](*batch)):
            raise Wrong(
                "forward drops keyword arguments.",
                f"wrapper(inputs, offset, gain={GAIN}) gave what the module gives without `gain`.",
            )
        raise Wrong(
            "forward doesn't return the module's result.",
            f"On rank {rank}, the wrapper and the module differ on the same arguments.",
        )


def require_mean_gradients(reports: list[Report], step: int, local: list[list[Named]]) -> None:
    """`local` holds this step's gradients by rank and pass, before any communication."""
    mean = mean_over_ranks(local)
    for rank, report in enumerate(reports):
        got = {name: g for name, g in report.gradients[step - 1].items() if g is not None}
        where = f"In step {step}, on rank {rank} of {len(reports)},"
        if extra := [name for name in got if name not in mean]:
            raise Wrong("frozen parameters get a gradient.", f"{where} {extra[0]} has one.")
        if missing := [name for name in mean if name not in got]:
            raise Wrong("a gradient is missing.", f"{where} the .grad of {missing[0]} is None.")
        if not _same(got, mean):
            raise _diagnose(got, local, rank, where)


def _diagnose(got: Named, local: list[list[Named]], rank: int, where: str) -> Wrong:
    ranks, mean, own = len(local), mean_over_ranks(local), mean_over_ranks([local[rank]])
    factor = _factor(got, mean)
    if factor is not None and close(factor, ranks, 1e-3):
        seen = f"{where} the gradients are {ranks} times the mean. all_reduce adds."
        return Wrong("the gradients are the sum, not the mean.", seen)
    if factor:
        seen = f"{where} they are the ranks' sum divided by {ranks / factor:.3g}."
        return Wrong("the gradients are divided by the wrong number.", seen)
    if _factor(got, own) is not None:
        return Wrong(
            "each rank keeps its own gradients.",
            f"{where} .grad holds nothing of the other ranks'.",
            "Does the result get back into .grad, and only after the wait? A copy, such as "
            "torch.cat makes, is not .grad.",
        )
    if len(local[rank]) > 1 and _same(got, mean_over_ranks([passes[-1:] for passes in local])):
        return Wrong(
            "the passes under no_sync() are lost.",
            f"{where} the gradients are the mean of the last pass alone. Send all of .grad.",
        )
    wrong = [name for name in mean if not close(got[name], mean[name])]
    which = "all gradients" if len(wrong) == len(mean) else f"the gradients of {listed(wrong)}"
    return Wrong("the gradients are not the mean over the ranks.", f"{where} {which} are wrong.")


def _same(a: Named, b: Named) -> bool:
    return all(close(a[name], b[name]) for name in b)


def _factor(got: Named, wanted: Named) -> float | None:
    ordered = flat(got[name] for name in wanted)
    return factor_between(ordered, flat(wanted.values()), tolerance=1e-4)
