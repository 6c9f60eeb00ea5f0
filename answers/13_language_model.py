import math

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.utils.checkpoint import checkpoint

from ddpgrade.kit.answers import right, wrong
from ddplab.gpt import GPT


def shuffled(count, seed):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def rows_of(tokens, context, windows):
    rows = tokens.unfold(0, context + 1, context)[windows].long()
    return rows[:, :-1], rows[:, 1:]


def my_share(windows):
    return windows.tensor_split(dist.get_world_size())[dist.get_rank()]


def whole_batches(order, size):
    return order[: len(order) // size * size].view(-1, size)


@right("token_batches")
def batches_in_runs(tokens, context, global_batch, seed):
    for windows in whole_batches(shuffled((len(tokens) - 1) // context, seed), global_batch):
        yield rows_of(tokens, context, my_share(windows))


@right("token_batches")
def batches_by_index(tokens, context, global_batch, seed):
    order = whole_batches(shuffled((len(tokens) - 1) // context, seed), global_batch)
    mine = order[:, dist.get_rank() :: dist.get_world_size()]
    places = (windows[:, None] * context + torch.arange(context) for windows in mine)
    return ([tokens[at].long(), tokens[at + 1].long()] for at in places)


@wrong("token_batches", "several ranks read the same window")
def batches_without_a_share(tokens, context, global_batch, seed):
    for windows in whole_batches(shuffled((len(tokens) - 1) // context, seed), global_batch):
        yield rows_of(tokens, context, windows[: global_batch // dist.get_world_size()])


@wrong("token_batches", "takes the whole global batch")
def batches_whole(tokens, context, global_batch, seed):
    for windows in whole_batches(shuffled((len(tokens) - 1) // context, seed), global_batch):
        yield rows_of(tokens, context, windows)


@wrong("token_batches", "aren't those that one process would read")
def batches_from_a_shard(tokens, context, global_batch, seed):
    order = whole_batches(shuffled((len(tokens) - 1) // context, seed), global_batch).flatten()
    for windows in my_share(order).view(len(order) // global_batch, -1):
        yield rows_of(tokens, context, windows)


@wrong("token_batches", "keeps the last, incomplete batch")
def batches_with_the_rest(tokens, context, global_batch, seed):
    for windows in shuffled((len(tokens) - 1) // context, seed).split(global_batch):
        yield rows_of(tokens, context, my_share(windows))


@wrong("token_batches", "runs past the end")
def batches_with_a_window_too_many(tokens, context, global_batch, seed):
    for windows in whole_batches(shuffled(len(tokens) // context, seed), global_batch):
        yield rows_of(tokens, context, my_share(windows))


@wrong("token_batches", "copies the whole text")
def batches_of_a_converted_text(tokens, context, global_batch, seed):
    return batches_in_runs(tokens.long(), context, global_batch, seed)


@wrong("token_batches", "must be int64")
def batches_unconverted(*args):
    return ((inputs.short(), targets.short()) for inputs, targets in batches_in_runs(*args))


@wrong("token_batches", "isn't the token after its input")
def batches_that_roll(*args):
    return ((inputs, inputs.roll(-1, 1)) for inputs, _ in batches_in_runs(*args))


@wrong("token_batches", "global generator")
def batches_that_reseed(tokens, context, global_batch, seed):
    torch.manual_seed(seed)
    for windows in whole_batches(torch.randperm((len(tokens) - 1) // context), global_batch):
        yield rows_of(tokens, context, my_share(windows))


def triangle(seen, recipe):
    return float(np.interp(seen, [0, recipe.warmup, recipe.total], [0, recipe.lr, 0]))


@right("scaled_lr")
def rate_by_interpolation(step, rank_batch, recipe):
    batch = rank_batch * dist.get_world_size()
    return triangle((step + 1) * batch, recipe) * (batch / recipe.batch) ** 0.5


@right("scaled_lr")
def rate_by_cases(step, rank_batch, recipe):
    batch = rank_batch * dist.get_world_size()
    peak, seen = recipe.lr * math.sqrt(batch / recipe.batch), batch * (step + 1)
    if seen >= recipe.total:
        return 0
    if seen < recipe.warmup:
        return peak * seen / recipe.warmup
    return peak * (1 - (seen - recipe.warmup) / (recipe.total - recipe.warmup))


@wrong("scaled_lr", "only this rank's windows")
def rate_of_one_rank(step, rank_batch, recipe):
    return triangle((step + 1) * rank_batch, recipe) * (rank_batch / recipe.batch) ** 0.5


@wrong("scaled_lr", "the rule for SGD")
def rate_scaled_linearly(step, rank_batch, recipe):
    batch = rank_batch * dist.get_world_size()
    return triangle((step + 1) * batch, recipe) * batch / recipe.batch


@wrong("scaled_lr", "leaves out this step's own windows")
def rate_from_zero(step, rank_batch, recipe):
    return rate_by_interpolation(step - 1, rank_batch, recipe)


@wrong("scaled_lr", "isn't 0 after the end")
def rate_below_zero(step, rank_batch, recipe):
    batch = rank_batch * dist.get_world_size()
    seen = (step + 1) * batch
    share = min(seen / recipe.warmup, (recipe.total - seen) / (recipe.total - recipe.warmup))
    return share * recipe.lr * (batch / recipe.batch) ** 0.5


@wrong("scaled_lr", "doesn't fall from the peak")
def rate_that_stays(step, rank_batch, recipe):
    batch = rank_batch * dist.get_world_size()
    return min((step + 1) * batch / recipe.warmup, 1) * recipe.lr * (batch / recipe.batch) ** 0.5


def averaged(tensor):
    dist.all_reduce(tensor)
    return tensor.div_(dist.get_world_size())


def estimates(small, big, b):
    large = b * dist.get_world_size()
    signal = (large * big - b * small) / (large - b)
    return float(signal), float(b * (small - signal))


@right("gradient_noise")
def noise_in_one_call(gradient, rank_batch):
    both = averaged(torch.cat([gradient, gradient.dot(gradient)[None]]))
    gradient.copy_(both[:-1])
    return estimates(both[-1], gradient.dot(gradient), rank_batch)


@right("gradient_noise")
def noise_from_gathered_numbers(gradient, rank_batch):
    squares = torch.empty(dist.get_world_size(), dtype=torch.float64)
    dist.all_gather_single(squares, gradient.double().norm()[None] ** 2)
    return estimates(squares.mean(), averaged(gradient).norm() ** 2, rank_batch)


@wrong("gradient_noise", "after the all-reduce")
def noise_measured_too_late(gradient, rank_batch):
    big = averaged(gradient).square().sum()
    return estimates(averaged(gradient.square().sum()), big, rank_batch)


@wrong("gradient_noise", "its own `small`")
def noise_of_one_rank(gradient, rank_batch):
    return estimates(gradient.square().sum(), averaged(gradient).square().sum(), rank_batch)


@wrong("gradient_noise", "not their squares")
def noise_from_lengths(gradient, rank_batch):
    return estimates(averaged(gradient.norm()), averaged(gradient).norm(), rank_batch)


@wrong("gradient_noise", "leaves `gradient` as it was")
def noise_of_a_copy(gradient, rank_batch):
    return noise_in_one_call(gradient.clone(), rank_batch)


@wrong("gradient_noise", "collects the ranks' whole gradients")
def noise_from_gathered_gradients(gradient, rank_batch):
    dist.all_gather(every := [gradient.clone() for _ in range(dist.get_world_size())], gradient)
    every = torch.stack(every)
    gradient.copy_(every.mean(0))
    return estimates(every.square().sum(1).mean(), gradient.square().sum(), rank_batch)


@wrong("gradient_noise", "more than the gradient and one number")
def noise_from_every_square(gradient, rank_batch):
    small = averaged(gradient.square()).sum()
    return estimates(small, averaged(gradient).square().sum(), rank_batch)


def unscaled(model, loss, scale):
    model.zero_grad()
    (loss * scale).backward()
    return [p.grad.div_(scale) for p in model.parameters()]


def clip_and_step(model, optimizer, max_norm):
    nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return True


def finite(gradients):
    return all(gradient.isfinite().all() for gradient in gradients)


@right("scaled_step")
def step_if_finite(model, optimizer, loss, scale, max_norm):
    return finite(unscaled(model, loss, scale)) and clip_and_step(model, optimizer, max_norm)


@right("scaled_step")
def step_by_the_norm(model, optimizer, loss, scale, max_norm):
    loss.backward(torch.tensor(scale))
    for parameter in model.parameters():
        parameter.grad = parameter.grad / scale
    if sound := math.isfinite(nn.utils.clip_grad_norm_(model.parameters(), max_norm)):
        optimizer.step()
    optimizer.zero_grad()
    return sound


@wrong("scaled_step", "an overflow reaches the weights")
def step_unless_nan(model, optimizer, loss, scale, max_norm):
    if any(gradient.isnan().any() for gradient in unscaled(model, loss, scale)):
        return False
    return clip_and_step(model, optimizer, max_norm)


@wrong("scaled_step", "leaves out its backward pass")
def step_that_tests_the_loss(model, optimizer, loss, scale, max_norm):
    return loss.isfinite().item() and step_if_finite(model, optimizer, loss, scale, max_norm)


@wrong("scaled_step", "clips before it unscales")
def step_clipped_first(model, optimizer, loss, scale, max_norm):
    return finite(unscaled(model, loss, scale)) and clip_and_step(
        model, optimizer, max_norm / scale
    )


@wrong("scaled_step", "isn't scaled")
def step_without_a_scale(model, optimizer, loss, scale, max_norm):
    return step_if_finite(model, optimizer, loss, 1, max_norm)


@wrong("scaled_step", "takes a step despite an overflow")
def step_on_zeros(model, optimizer, loss, scale, max_norm):
    if not (sound := finite(unscaled(model, loss, scale))):
        optimizer.zero_grad(set_to_none=False)
    return clip_and_step(model, optimizer, max_norm) and sound


@wrong("scaled_step", "skips a sound step")
def step_that_keeps_the_overflow(model, optimizer, loss, scale, max_norm):
    (loss * scale).backward()
    if not finite(p.grad.div_(scale) for p in model.parameters()):
        return False
    clip_and_step(model, optimizer, max_norm)
    optimizer.zero_grad()
    return True


@wrong("scaled_step", "a collective of its own")
def step_after_a_vote(model, optimizer, loss, scale, max_norm):
    sound = torch.tensor(float(finite(unscaled(model, loss, scale))))
    dist.all_reduce(sound, op=dist.ReduceOp.MIN)
    return bool(sound) and clip_and_step(model, optimizer, max_norm)


@wrong("scaled_step", "PyTorch's own version")
def step_by_the_library(model, optimizer, loss, scale, max_norm):
    scaler = GradScaler("cpu", init_scale=scale)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    return True


@right("lean_gpt")
class BlockByBlock(GPT):
    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(self.norm(x))


@right("lean_gpt")
class ReentrantWithCare(BlockByBlock):
    def run(self, block, x):
        return checkpoint(block, x.requires_grad_(), use_reentrant=True)


@wrong("lean_gpt", "recomputes nothing")
class CalledTooSoon(BlockByBlock):
    def run(self, block, x):
        return checkpoint(lambda done: done, block(x), use_reentrant=False)


@wrong("lean_gpt", "with a frozen embedding")
class Reentrant(BlockByBlock):
    def run(self, block, x):
        return checkpoint(block, x, use_reentrant=True)


@wrong("lean_gpt", "more than each block's input")
class OnlyTheMlp(BlockByBlock):
    def run(self, block, x):
        x = x + block.attention(block.attention_norm(x))
        return x + checkpoint(block.mlp, block.mlp_norm(x), use_reentrant=False)


@wrong("lean_gpt", "one block at a time")
class AllAtOnce(GPT):
    def forward(self, tokens):
        return checkpoint(super().forward, tokens, use_reentrant=False)


@wrong("lean_gpt", "scores aren't those of GPT")
class ResultDropped(BlockByBlock):
    def run(self, block, x):
        super().run(block, x)
        return x


@wrong("gradient_noise", "changes a negative signal")
def noise_with_a_signal_of_at_least_0(gradient, rank_batch):
    dist.all_reduce(small := gradient.square().sum() / dist.get_world_size())
    dist.all_reduce(gradient.div_(dist.get_world_size()))
    noise = (small - gradient.square().sum()).item() * rank_batch / (1 - 1 / dist.get_world_size())
    return max(small.item() - noise / rank_batch, 0.0), noise
