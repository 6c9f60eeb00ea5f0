from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

from ddpgrade.kit.answers import right, wrong


def summed(value):
    total = torch.as_tensor(value).detach().clone()
    dist.all_reduce(total)
    return total


def averaged(value):
    return summed(value).item() / dist.get_world_size()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@right("train_step")
def step_that_zeroes_last(model, optimizer, criterion, inputs, targets):
    loss = criterion(model(inputs), targets)
    loss.backward()
    optimizer.step()
    model.zero_grad(set_to_none=False)
    return averaged(loss)


@right("train_step")
def step_by_closure_and_objects(model, optimizer, criterion, inputs, targets):
    def closure():
        optimizer.zero_grad()
        loss = criterion(model(inputs), targets)
        loss.backward()
        return loss.item()

    losses = [None] * dist.get_world_size()
    dist.all_gather_object(losses, optimizer.step(closure))
    return sum(losses) / len(losses)


@wrong("train_step", "each rank returns its own loss")
def step_with_local_loss(model, optimizer, criterion, inputs, targets):
    return descend(optimizer, criterion(model(inputs), targets)).item()


@wrong("train_step", "world size times too much")
def step_with_summed_loss(model, optimizer, criterion, inputs, targets):
    return summed(descend(optimizer, criterion(model(inputs), targets))).item()


@wrong("train_step", "must return a float")
def step_returning_a_tensor(model, optimizer, criterion, inputs, targets):
    return descend(optimizer, criterion(model(inputs), targets))


@wrong("train_step", "left over from the step before")
def step_without_zeroing(model, optimizer, criterion, inputs, targets):
    loss = criterion(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return averaged(loss)


@wrong("train_step", "the weights never change")
def step_without_stepping(model, optimizer, criterion, inputs, targets):
    optimizer.zero_grad()
    loss = criterion(model(inputs), targets)
    loss.backward()
    return averaged(loss)


@wrong("train_step", "steps with no gradient")
def step_zeroing_too_late(model, optimizer, criterion, inputs, targets):
    loss = criterion(model(inputs), targets)
    loss.backward()
    optimizer.zero_grad()
    optimizer.step()
    return averaged(loss)


@wrong("train_step", "0.500 times one process's")
def step_dividing_again(model, optimizer, criterion, inputs, targets):
    loss = criterion(model(inputs), targets) / dist.get_world_size()
    return summed(descend(optimizer, loss)).item()


@wrong("train_step", "All-reduce a detached copy")
def step_reducing_the_attached_loss(model, optimizer, criterion, inputs, targets):
    loss = criterion(model(inputs), targets)
    dist.all_reduce(loss)
    return descend(optimizer, loss / dist.get_world_size()).item()


@wrong("train_step", "DDP never averaged them")
def step_around_the_wrapper(model, optimizer, criterion, inputs, targets):
    return averaged(descend(optimizer, criterion(model.module(inputs), targets)))


@wrong("train_step", "only some ranks update")
def step_on_rank_zero(model, optimizer, criterion, inputs, targets):
    optimizer.zero_grad()
    loss = criterion(model(inputs), targets)
    loss.backward()
    if dist.get_rank() == 0:
        optimizer.step()
    return averaged(loss)


@wrong("train_step", "without the optimizer")
def step_by_hand(model, optimizer, criterion, inputs, targets):
    model.zero_grad()
    loss = criterion(model(inputs), targets)
    loss.backward()
    for parameter in model.parameters():
        parameter.data -= optimizer.defaults["lr"] * parameter.grad
    return averaged(loss)


@wrong("train_step", "points the wrong way")
def step_uphill(model, optimizer, criterion, inputs, targets):
    return -averaged(descend(optimizer, -criterion(model(inputs), targets)))


@right("average_metrics")
def metrics_one_by_one(metrics):
    for name in sorted(metrics, reverse=True):
        metrics[name] = averaged(metrics[name])
    return metrics


@right("average_metrics")
def metrics_by_objects(metrics):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, metrics)
    return {name: sum(other[name] for other in everyone) / len(everyone) for name in metrics}


def packed(metrics, names):
    return (summed([metrics[name] for name in names]) / dist.get_world_size()).tolist()


@wrong("average_metrics", "different metrics are added together")
def metrics_in_dict_order(metrics):
    return {name: averaged(value) for name, value in metrics.items()}


@wrong("average_metrics", "under the wrong names")
def metrics_unpacked_in_dict_order(metrics):
    return dict(zip(metrics, packed(metrics, sorted(metrics)), strict=True))


# Which verdict it gets depends on the hash seed; each gives the values.
@wrong("average_metrics", "The ranks' values of")
def metrics_in_set_order(metrics):
    names = list(set(metrics))
    return dict(zip(names, packed(metrics, names), strict=True))


@wrong("average_metrics", "sums, not means")
def metrics_summed(metrics):
    return {name: summed(metrics[name]).item() for name in sorted(metrics)}


@wrong("average_metrics", "must be floats")
def metrics_as_tensors(metrics):
    return {name: summed(metrics[name]) / dist.get_world_size() for name in sorted(metrics)}


@wrong("average_metrics", "keeps its own values")
def metrics_not_read_back(metrics):
    packed(metrics, sorted(metrics))
    return metrics


@wrong("average_metrics", "under the wrong names")
def metrics_sorted_without_case(metrics):
    names = sorted(metrics, key=str.lower)
    return dict(zip(names, packed(metrics, names), strict=True))


@wrong("average_metrics", "not the mean over the ranks")
def metrics_never_negative(metrics):
    return {name: averaged(max(metrics[name], 0.0)) for name in sorted(metrics)}


@wrong("average_metrics", "without the others'")
def metrics_only_divided(metrics):
    return {name: value / dist.get_world_size() for name, value in metrics.items()}


def accumulate(model, criterion, micro_batches, divisor, syncs):
    for left, (inputs, targets) in zip(range(len(micro_batches))[::-1], micro_batches, strict=True):
        with nullcontext() if syncs(left) else model.no_sync():
            (criterion(model(inputs), targets) / divisor).backward()


def finish(optimizer):
    optimizer.step()
    optimizer.zero_grad()


@right("accumulate_step")
def accumulate_and_scale_afterwards(model, optimizer, criterion, micro_batches):
    accumulate(model, criterion, micro_batches, 1, lambda left: left == 0)
    for parameter in model.parameters():
        parameter.grad /= len(micro_batches)
    finish(optimizer)
    return averaged(1.0)


@right("accumulate_step")
def accumulate_and_reduce_by_hand(model, optimizer, criterion, micro_batches):
    accumulate(model, criterion, micro_batches, len(micro_batches), lambda left: False)
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
    finish(optimizer)


@wrong("accumulate_step", "all-reduced too often")
def accumulate_without_no_sync(model, optimizer, criterion, micro_batches):
    accumulate(model, criterion, micro_batches, len(micro_batches), lambda left: True)
    finish(optimizer)


@wrong("accumulate_step", "decides during the forward pass")
def accumulate_with_forward_outside(model, optimizer, criterion, micro_batches):
    for number, (inputs, targets) in enumerate(micro_batches, 1):
        loss = criterion(model(inputs), targets) / len(micro_batches)
        with nullcontext() if number == len(micro_batches) else model.no_sync():
            loss.backward()
    finish(optimizer)


@wrong("accumulate_step", "added up, not averaged")
def accumulate_unscaled(model, optimizer, criterion, micro_batches):
    accumulate(model, criterion, micro_batches, 1, lambda left: left == 0)
    finish(optimizer)


@wrong("accumulate_step", "DDP never averaged them")
def accumulate_all_inside(model, optimizer, criterion, micro_batches):
    accumulate(model, criterion, micro_batches, len(micro_batches), lambda left: False)
    finish(optimizer)


@wrong("accumulate_step", "something local was added")
def accumulate_syncing_first(model, optimizer, criterion, micro_batches):
    count = len(micro_batches)
    accumulate(model, criterion, micro_batches, count, lambda left: left == count - 1)
    finish(optimizer)


@wrong("accumulate_step", "more than one step")
def accumulate_stepping_each_time(model, optimizer, criterion, micro_batches):
    for inputs, targets in micro_batches:
        descend(optimizer, criterion(model(inputs), targets))


@wrong("accumulate_step", "saves no memory")
def accumulate_by_joining(model, optimizer, criterion, micro_batches):
    inputs, targets = map(torch.cat, zip(*micro_batches, strict=True))
    descend(optimizer, criterion(model(inputs), targets))


def gradients(model, criterion, inputs, targets):
    model.zero_grad()
    criterion(model(inputs), targets).backward()
    return [parameter.grad for parameter in model.parameters()]


@right("clipped_step")
def clip_by_hand(model, optimizer, criterion, inputs, targets, max_norm):
    grads = gradients(model, criterion, inputs, targets)
    norm = sum(grad.square().sum().item() for grad in grads) ** 0.5
    for grad in grads:
        grad *= min(1, max_norm / norm)
    optimizer.step()
    return norm


@right("clipped_step")
def clip_and_zero_last(model, optimizer, criterion, inputs, targets, max_norm):
    criterion(model(inputs), targets).backward()
    norm = clip_grad_norm_(model.module.parameters(), max_norm=max_norm)
    finish(optimizer)
    return float(norm)


@wrong("clipped_step", "gets the unclipped gradient")
def clip_after_the_step(model, optimizer, criterion, inputs, targets, max_norm):
    descend(optimizer, criterion(model(inputs), targets))
    return clip_grad_norm_(model.parameters(), max_norm).item()


@wrong("clipped_step", "direction has changed")
def clip_each_value(model, optimizer, criterion, inputs, targets, max_norm):
    norm = get_total_norm(gradients(model, criterion, inputs, targets))
    clip_grad_value_(model.parameters(), max_norm)
    optimizer.step()
    return norm.item()


@wrong("clipped_step", "under the limit is stretched")
def clip_always(model, optimizer, criterion, inputs, targets, max_norm):
    grads = gradients(model, criterion, inputs, targets)
    norm = get_total_norm(grads).item()
    for grad in grads:
        grad *= max_norm / norm
    optimizer.step()
    return norm


@wrong("clipped_step", "the norm after clipping")
def clip_then_measure(model, optimizer, criterion, inputs, targets, max_norm):
    grads = gradients(model, criterion, inputs, targets)
    clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return get_total_norm(grads).item()


@wrong("clipped_step", "a collective that isn't needed")
def clip_and_average_the_norm(model, optimizer, criterion, inputs, targets, max_norm):
    gradients(model, criterion, inputs, targets)
    norm = clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return averaged(norm)


@wrong("clipped_step", "called all_gather_object")
def clip_and_gather_the_norms(*args):
    norms = [None] * dist.get_world_size()
    dist.all_gather_object(norms, clip_by_hand(*args))
    return max(norms)


@wrong("clipped_step", "direction has changed")
def clip_a_tied_weight_twice(model, optimizer, criterion, inputs, targets, max_norm):
    gradients(model, criterion, inputs, targets)
    by_layer = [p for layer in model.modules() for p in layer.parameters(recurse=False)]
    norm = clip_grad_norm_(by_layer, max_norm)
    optimizer.step()
    return norm.item()


def own_sum(model, inputs, targets):
    return cross_entropy(model(inputs), targets, reduction="sum")


@right("token_step")
def tokens_by_mean_count(model, optimizer, inputs, targets):
    loss = own_sum(model, inputs, targets) / averaged((targets >= 0).sum())
    return averaged(descend(optimizer, loss))


@right("token_step")
def tokens_by_scaling_gradients(model, optimizer, inputs, targets):
    real = targets != -100
    loss = cross_entropy(model(inputs)[real], targets[real], reduction="none").sum()
    loss.backward()
    total, count = summed([loss.item(), real.sum().item()]).tolist()
    for parameter in model.parameters():
        parameter.grad *= dist.get_world_size() / count
    finish(optimizer)
    return total / count


@wrong("token_step", "don't all count the same")
def tokens_by_local_mean(model, optimizer, inputs, targets):
    return averaged(descend(optimizer, cross_entropy(model(inputs), targets)))


@wrong("token_step", "the gradient is too small")
def tokens_without_world_size(model, optimizer, inputs, targets):
    loss = own_sum(model, inputs, targets) / summed((targets >= 0).sum())
    return summed(descend(optimizer, loss)).item()


@wrong("token_step", "padding is counted")
def tokens_with_padding(model, optimizer, inputs, targets):
    return averaged(descend(optimizer, own_sum(model, inputs, targets) / len(targets)))


@wrong("token_step", "nan when a rank has only padding")
def tokens_by_reweighting_the_mean(model, optimizer, inputs, targets):
    count = (targets >= 0).sum()
    loss = cross_entropy(model(inputs), targets) * count / averaged(count)
    return averaged(descend(optimizer, loss))


@wrong("token_step", "the ranks return different losses")
def tokens_returning_the_share(model, optimizer, inputs, targets):
    loss = own_sum(model, inputs, targets) / averaged((targets >= 0).sum())
    return descend(optimizer, loss).item()


@wrong("token_step", "only padding skips backward()")
def tokens_skipping_only_backward(model, optimizer, inputs, targets):
    loss = own_sum(model, inputs, targets) / averaged((targets >= 0).sum())
    if (targets >= 0).any():
        descend(optimizer, loss)
    return averaged(loss)


@wrong("token_step", "only padding skips backward()")
def tokens_leaving_at_once(model, optimizer, inputs, targets):
    return tokens_by_mean_count(model, optimizer, inputs, targets) if targets.max() >= 0 else 0.0


@wrong("token_step", "only padding skips backward()")
def tokens_skipping_an_empty_batch(model, optimizer, inputs, targets):
    count = averaged((targets >= 0).sum())
    if not (targets >= 0).any():
        return 0.0
    return averaged(descend(optimizer, own_sum(model, inputs, targets) / count))


@wrong("token_step", "only padding is counted as having a token")
def tokens_with_at_least_one_each(model, optimizer, inputs, targets):
    count = max(int((targets >= 0).sum()), 1)
    return averaged(descend(optimizer, own_sum(model, inputs, targets) / averaged(count)))


@wrong("token_step", "the ranks agree, but not with one process")
def tokens_without_class_zero(model, optimizer, inputs, targets):
    return tokens_by_mean_count(model, optimizer, inputs, targets.where(targets > 0, -100))
