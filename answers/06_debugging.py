import copy
import math
import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.kit.answers import right, wrong


def total(number, op=dist.ReduceOp.SUM):
    tensor = torch.tensor(float(number), dtype=torch.float64)
    dist.all_reduce(tensor, op=op)
    return tensor.item()


def on_rank_0(value):
    return value if dist.get_rank() == 0 else None


@right("progress_report")
def report_by_reduce(correct, seen):
    counts = torch.tensor([correct, seen])
    dist.reduce(counts, dst=0)
    if dist.get_rank() == 0:
        return (counts[0] / counts[1]).item()


@right("progress_report")
def report_by_gathering(correct, seen):
    pairs = [None] * dist.get_world_size()
    dist.all_gather_object(pairs, (correct, seen))
    return on_rank_0(sum(c for c, _ in pairs) / sum(s for _, s in pairs))


@wrong("progress_report", "some ranks skip a collective")
def report_unrepaired(correct, seen):
    if dist.get_rank() == 0:
        return total(correct) / total(seen)


@wrong("progress_report", "has seen nothing skips")
def report_half_repaired(correct, seen):
    if seen == 0:
        return None
    return on_rank_0(total(correct) / total(seen))


@wrong("progress_report", "only its own samples")
def report_without_collectives(correct, seen):
    return on_rank_0(correct / max(seen, 1))


@wrong("progress_report", "the accuracy is wrong")
def report_mean_of_accuracies(correct, seen):
    return on_rank_0(total(correct / max(seen, 1)) / dist.get_world_size())


@wrong("progress_report", "must return None")
def report_everywhere(correct, seen):
    return total(correct) / total(seen)


@wrong("progress_report", "must return a float")
def report_nothing_from_an_idle_rank_0(correct, seen):
    accuracy = total(correct) / total(seen)
    return on_rank_0(accuracy) if seen else None


@wrong("progress_report", "must return a float")
def report_nothing_for_no_hits(correct, seen):
    return on_rank_0(total(correct) / total(seen) or None)


@wrong("progress_report", "it divides by zero")
def report_weighted_accuracies(correct, seen):
    return on_rank_0(total(correct / seen * seen) / total(seen))


def guarded(is_bad, zero=True, result=bool):
    def step(model, optimizer, criterion, inputs, targets):
        if zero:
            optimizer.zero_grad()
        loss = criterion(model(inputs), targets)
        if is_bad(loss.item()):
            return result(False)
        loss.backward()
        optimizer.step()
        return result(True)

    return step


def any_bad(loss):
    return not math.isfinite(total(loss))


@right("guarded_step")
def guard_by_summed_loss(*args):
    return guarded(any_bad)(*args)


@right("guarded_step")
def guard_after_backward(model, optimizer, criterion, inputs, targets):
    loss = criterion(model(inputs), targets)
    loss.backward()
    if good := not any_bad(loss.item()):
        optimizer.step()
    optimizer.zero_grad()
    return good


@wrong("guarded_step", "can lose a nan")
def guard_by_largest_loss(*args):
    return guarded(lambda loss: not math.isfinite(total(loss, dist.ReduceOp.MAX)))(*args)


@wrong("guarded_step", "although a loss is infinite")
def guard_by_averaged_gradient(model, optimizer, criterion, inputs, targets):
    criterion(model(inputs), targets).backward()
    good = all(p.grad.isfinite().all() for p in model.parameters())
    if good:
        optimizer.step()
    optimizer.zero_grad()
    return good


@wrong("guarded_step", "don't skip together")
def guard_alone(*args):
    return guarded(lambda loss: not math.isfinite(loss))(*args)


@wrong("guarded_step", "bad gradient reaches the weights")
def guard_against_nan_only(*args):
    return guarded(lambda loss: math.isnan(total(loss)))(*args)


@wrong("guarded_step", "bad gradient reaches the weights")
def guard_only_the_optimizer(model, optimizer, criterion, inputs, targets):
    optimizer.zero_grad()
    loss = criterion(model(inputs), targets)
    loss.backward()
    if loss.isfinite():
        optimizer.step()
    return bool(loss.isfinite())


@wrong("guarded_step", "must be skipped")
def guard_by_zero_gradient(model, optimizer, criterion, inputs, targets):
    optimizer.zero_grad()
    loss = criterion(model(inputs), targets)
    loss.backward()
    if bad := any_bad(loss.item()):
        optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    return not bad


@wrong("guarded_step", "a good step differs")
def guard_without_zero_grad(*args):
    return guarded(any_bad, zero=False)(*args)


@wrong("guarded_step", "doesn't step although")
def guard_against_everything(*args):
    return guarded(lambda loss: True)(*args)


@wrong("guarded_step", "changes the optimizer's state")
def guard_and_forget_the_momentum(model, optimizer, *args):
    if not (stepped := guard_by_summed_loss(model, optimizer, *args)):
        optimizer.state.clear()
    return stepped


@wrong("guarded_step", "whether it stepped")
def guard_says_the_opposite(*args):
    return guarded(any_bad, result=lambda stepped: not stepped)(*args)


@wrong("guarded_step", "True or False")
def guard_returns_a_tensor(*args):
    return guarded(any_bad, result=torch.tensor)(*args)


@wrong("guarded_step", "loss was -inf")
def guard_against_plus_infinity_only(*args):
    return guarded(lambda loss: not total(loss) < math.inf)(*args)


@wrong("guarded_step", "loss was 1e+30")
def guard_against_large_losses(*args):
    return guarded(lambda loss: not abs(total(loss)) < 1e6)(*args)


@wrong("guarded_step", "bad gradient reaches the weights")
def guard_against_exactly_one(*args):
    return guarded(lambda loss: total(not math.isfinite(loss)) == 1)(*args)


@wrong("guarded_step", "changes the optimizer's state")
def guard_by_restoring_the_weights(model, optimizer, criterion, inputs, targets):
    before = copy.deepcopy(model.state_dict())
    optimizer.zero_grad()
    loss = criterion(model(inputs), targets)
    loss.backward()
    optimizer.step()
    if bad := any_bad(loss.item()):
        model.load_state_dict(before)
    return not bad


def drawn(labels, keep, generator=None):
    luck = torch.rand(len(labels), generator=generator)
    return ((labels != 0) | (luck < keep)).nonzero().flatten()


def from_rank_0(value):
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]


@right("thin_out")
def thin_by_shared_seed(labels, keep):
    seed = from_rank_0(random.randrange(2**31))
    return drawn(labels, keep, torch.Generator().manual_seed(seed)).tolist()


@right("thin_out")
def thin_by_shared_list(labels, keep):
    own = [i for i, label in enumerate(labels.tolist()) if label or random.random() < keep]
    return from_rank_0(own)


@wrong("thin_out", "different datasets")
def thin_behind_a_barrier(labels, keep):
    dist.barrier()
    return drawn(labels, keep).tolist()


@wrong("thin_out", "Do you read that list?")
def thin_and_drop_the_box(labels, keep):
    kept = drawn(labels, keep).tolist()
    dist.broadcast_object_list([kept], src=0)
    return kept


@wrong("thin_out", "length depends on")
def thin_by_ragged_broadcast(labels, keep):
    kept = drawn(labels, keep)
    dist.broadcast(kept, src=0)
    return kept.tolist()


@wrong("thin_out", "equally long")
def thin_to_the_shortest(labels, keep):
    kept = drawn(labels, keep).tolist()
    return kept[: int(total(len(kept), dist.ReduceOp.MIN))]


@wrong("thin_out", "every call keeps the same")
def thin_by_fixed_seed(labels, keep):
    return drawn(labels, keep, torch.Generator().manual_seed(0)).tolist()


@wrong("thin_out", "global generators")
def thin_by_global_seed(labels, keep):
    torch.manual_seed(from_rank_0(random.randrange(2**31)))
    return drawn(labels, keep).tolist()


@wrong("thin_out", "wrong share")
def thin_to_the_union(labels, keep):
    lists = [None] * dist.get_world_size()
    dist.all_gather_object(lists, drawn(labels, keep).tolist())
    return sorted(set().union(*lists))


@wrong("thin_out", "a list of ints")
def thin_to_a_tensor(labels, keep):
    return from_rank_0(drawn(labels, keep))


@wrong("thin_out", "Afterwards random.random gave")
def thin_by_pythons_global_seed(labels, keep):
    random.seed(from_rank_0(torch.randint(2**31, ()).item()))
    return [i for i, label in enumerate(labels.tolist()) if label or random.random() < keep]


@wrong("thin_out", "Afterwards numpy.random.random gave")
def thin_by_numpys_global_seed(labels, keep):
    np.random.seed(from_rank_0(random.randrange(2**31)))
    return np.flatnonzero((labels.numpy() != 0) | (np.random.rand(len(labels)) < keep)).tolist()


@right("thin_out")
def thin_by_a_borrowed_generator(labels, keep):
    with torch.random.fork_rng():
        return thin_by_global_seed(labels, keep)


@wrong("thin_out", "whose label isn't 0")
def thin_negative_labels_too(labels, keep):
    return thin_by_shared_seed(labels.clamp(min=0), keep)


@wrong("thin_out", "rising order")
def thin_and_put_the_zeros_last(labels, keep):
    return sorted(thin_by_shared_seed(labels, keep), key=lambda index: bool(labels[index] == 0))


def losses_of(model, optimizer, criterion, batches, each=float):
    losses = []
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = criterion(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(each(loss.item()))
    return losses


def mean_of(losses):
    return total(sum(losses)) / total(len(losses))


@right("train_uneven")
def uneven_by_the_wrappers_method(model, *args):
    with model.join():
        losses = losses_of(model, *args)
    return mean_of(losses)


@right("train_uneven")
def uneven_by_empty_steps(model, optimizer, criterion, batches):
    batches = list(batches)
    longest = int(total(len(batches), dist.ReduceOp.MAX))
    losses = losses_of(model, optimizer, criterion, batches)
    filler = [(torch.zeros(1, model.module.in_features), None)] * (longest - len(batches))
    losses_of(model, optimizer, lambda outputs, _: 0 * outputs.sum(), filler)
    return mean_of(losses)


@wrong("train_uneven", "leaves the others waiting")
def uneven_without_join(*args):
    return mean_of(losses_of(*args))


@wrong("train_uneven", "a barrier can't")
def uneven_with_a_barrier(*args):
    losses = losses_of(*args)
    dist.barrier()
    return mean_of(losses)


@wrong("train_uneven", "Join doesn't answer")
def uneven_reducing_in_the_loop(model, *args):
    with Join([model]):
        return sum(losses_of(model, *args, each=total))


@wrong("train_uneven", "Join doesn't answer")
def uneven_reducing_inside_the_block(model, *args):
    with Join([model]):
        return mean_of(losses_of(model, *args))


@wrong("train_uneven", "an averaging of gradients that never comes")
def uneven_without_backward(model, optimizer, criterion, batches):
    with Join([model]):
        losses = [criterion(model(inputs), targets).item() for inputs, targets in batches]
    return mean_of(losses)


@wrong("train_uneven", "leaves batches out")
def uneven_cut_short(model, optimizer, criterion, batches):
    batches = list(batches)
    shortest = int(total(len(batches), dist.ReduceOp.MIN))
    return mean_of(losses_of(model, optimizer, criterion, batches[:shortest]))


@wrong("train_uneven", "still working")
def uneven_by_active_ranks(model, *args):
    with Join([model], divide_by_initial_world_size=False):
        losses = losses_of(model, *args)
    return mean_of(losses)


@wrong("train_uneven", "the mean loss is wrong")
def uneven_mean_of_means(model, *args):
    with Join([model]):
        losses = losses_of(model, *args)
    return total(sum(losses) / max(len(losses), 1)) / dist.get_world_size()


@wrong("train_uneven", "the mean loss is wrong")
def uneven_mean_over_samples(model, optimizer, criterion, batches):
    batches = list(batches)
    with Join([model]):
        losses = losses_of(model, optimizer, criterion, batches)
    return mean_of(
        [loss for loss, (inputs, _) in zip(losses, batches, strict=True) for _ in inputs]
    )


@wrong("train_uneven", "the weights differ from one process's")
def uneven_with_its_own_criterion(model, optimizer, criterion, batches):
    return uneven_by_the_wrappers_method(model, optimizer, F.mse_loss, batches)


@wrong("train_uneven", "asks a stream for its length")
def uneven_counting_first(model, optimizer, criterion, batches):
    return total(len(batches))


def freeze(model, inputs, unused=lambda gradient: gradient is None):
    model(inputs).mean().backward()
    for parameter in model.parameters():
        if unused(parameter.grad):
            parameter.requires_grad = False


@right("freeze_and_wrap")
def freeze_by_autograd_grad(model, inputs):
    trained = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(model(inputs).sum(), trained, allow_unused=True)
    for parameter, gradient in zip(trained, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
    return DDP(model)


@right("freeze_and_wrap")
def freeze_and_zero_the_wrapper(model, inputs):
    freeze(model, inputs)
    wrapped = DDP(model)
    wrapped.zero_grad(set_to_none=False)
    return wrapped


@wrong("freeze_and_wrap", "not frozen")
def freeze_nothing(model, inputs):
    return DDP(model)


@wrong("freeze_and_wrap", "in every step")
def freeze_nothing_and_search(model, inputs):
    return DDP(model, find_unused_parameters=True)


@wrong("freeze_and_wrap", "still waits")
def freeze_after_wrapping(model, inputs):
    wrapped = DDP(model)
    freeze(model, inputs)
    model.zero_grad()
    return wrapped


@wrong("freeze_and_wrap", "in use")
def freeze_zero_gradients(model, inputs):
    freeze(model, inputs, lambda gradient: gradient is None or not gradient.any())
    model.zero_grad()
    return DDP(model)


@wrong("freeze_and_wrap", "leaves gradients behind")
def freeze_and_keep_the_gradients(model, inputs):
    freeze(model, inputs)
    return DDP(model)


@wrong("freeze_and_wrap", "the model in DDP")
def freeze_without_wrapping(model, inputs):
    freeze(model, inputs)
    return model


def freeze_layers(model, inputs, unused):
    model(inputs).sum().backward()
    for layer in model.children():
        if unused(parameter.grad is None for parameter in layer.parameters()):
            layer.requires_grad_(False)
    model.zero_grad()
    return DDP(model)


@wrong("freeze_and_wrap", "only their layer's weight")
def freeze_wholly_unused_layers(model, inputs):
    return freeze_layers(model, inputs, all)


@wrong("freeze_and_wrap", "in use")
def freeze_partly_unused_layers(model, inputs):
    return freeze_layers(model, inputs, any)


@wrong("freeze_and_wrap", "it thaws")
def freeze_after_thawing(model, inputs):
    return freeze_by_autograd_grad(model.requires_grad_(), inputs)


@wrong("freeze_and_wrap", "in eval mode")
def freeze_in_eval_mode(model, inputs):
    return freeze_by_autograd_grad(model.eval(), inputs)


@wrong("freeze_and_wrap", "changes the model's weights")
def freeze_after_a_step(model, inputs):
    freeze(model, inputs)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()
    return DDP(model)


def tune(model, batches, lr, watch=total, rose=lambda losses: losses[-1] > losses[-2]):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    losses = []
    for inputs, targets in batches:
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(watch(loss.item()))
        if len(losses) > 1 and rose(losses):
            optimizer.param_groups[0]["lr"] *= 0.5


def with_new_head(net):
    net.head.reset_parameters()
    return DDP(net)


@right("fine_tune")
def tune_by_summed_loss(net, batches, lr):
    tune(with_new_head(net), batches, lr)


@right("fine_tune")
def tune_with_a_broadcast_head(net, batches, lr):
    model = DDP(net)
    net.head.reset_parameters()
    for parameter in net.head.parameters():
        dist.broadcast(parameter.data, src=0)
    tune(model, batches, lr, lambda loss: total(loss, dist.ReduceOp.AVG))
    return model


@wrong("fine_tune", "before the first step")
def tune_with_a_late_head(net, batches, lr):
    model = DDP(net)
    net.head.reset_parameters()
    tune(model, batches, lr)


@wrong("fine_tune", "in the first step")
def tune_past_the_wrapper(net, batches, lr):
    tune(with_new_head(net).module, batches, lr)


@wrong("fine_tune", "after some good steps")
def tune_by_local_loss(net, batches, lr):
    tune(with_new_head(net), batches, lr, float)


@wrong("fine_tune", "follows rank 0's loss")
def tune_by_rank_0(net, batches, lr):
    tune(with_new_head(net), batches, lr, from_rank_0)


@wrong("fine_tune", "not with one process")
def tune_by_largest_loss(net, batches, lr):
    tune(with_new_head(net), batches, lr, lambda loss: total(loss, dist.ReduceOp.MAX))


@wrong("fine_tune", "never falls")
def tune_without_the_schedule(net, batches, lr):
    tune(with_new_head(net), batches, lr, lambda loss: 0)


@wrong("fine_tune", "keeps its old weights")
def tune_the_old_head(net, batches, lr):
    tune(DDP(net), batches, lr)


@wrong("fine_tune", "not with one process")
def tune_against_the_best_loss(net, batches, lr):
    tune(with_new_head(net), batches, lr, rose=lambda losses: losses[-1] > min(losses))


@wrong("fine_tune", "not after a tie")
def tune_halving_after_a_tie(net, batches, lr):
    tune(with_new_head(net), batches, lr, rose=lambda losses: losses[-1] >= losses[-2])


@wrong("fine_tune", "however slightly")
def tune_with_a_tolerance(net, batches, lr):
    tune(with_new_head(net), batches, lr, rose=lambda losses: losses[-1] > losses[-2] + 0.01)


@wrong("fine_tune", "the body loses its weights")
def tune_from_scratch(net, batches, lr):
    net.body.reset_parameters()
    tune(with_new_head(net), batches, lr)


@wrong("fine_tune", "Does it start from `lr`?")
def tune_at_its_own_rate(net, batches, lr):
    tune(with_new_head(net), batches, 0.01)


@wrong("fine_tune", "Is it plain SGD")
def tune_without_zero_grad(net, batches, lr):
    model = with_new_head(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for inputs, targets in batches:
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()


@wrong("fine_tune", "the weights never change")
def tune_at_a_rate_of_zero(net, batches, lr):
    tune(with_new_head(net), batches, 0)
