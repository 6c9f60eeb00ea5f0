import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

from ddpgrade.kit.answers import right, wrong


def summed(tensor, op="SUM"):
    dist.all_reduce(total := tensor.clone(), op=getattr(dist.ReduceOp, op))
    return total


def gathered(tensor):
    pieces = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, tensor)
    return pieces


@right("copy_to_ranks")
class Copy(Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: summed(gradient))


@right("copy_to_ranks")
class CopyAndGather(Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: sum(gathered(gradient)))


@wrong("copy_to_ranks", "only the gradient through this rank's part")
class CopyWithoutAWayBack(Copy):
    backward = staticmethod(lambda ctx, gradient: gradient)


@wrong("copy_to_ranks", "averages the ranks' gradients")
class CopyThatAverages(Copy):
    backward = staticmethod(lambda ctx, gradient: summed(gradient) / dist.get_world_size())


@wrong("copy_to_ranks", "adds up the ranks' copies")
@wrong("sum_over_ranks", "once for each rank")
class SumBothWays(Copy):
    forward = staticmethod(lambda ctx, x: summed(x))


@wrong("copy_to_ranks", "forward pass communicates more")
class CopyByBroadcast(Copy):
    forward = staticmethod(lambda ctx, x: dist.broadcast(x, 0) or x)


@wrong("copy_to_ranks", "changes the gradient that it is given")
class CopyInPlace(Copy):
    backward = staticmethod(lambda ctx, gradient: dist.all_reduce(gradient) or gradient)


@right("sum_over_ranks")
class Sum(Function):
    forward = staticmethod(lambda ctx, x: summed(x))
    backward = staticmethod(lambda ctx, gradient: gradient)


@right("sum_over_ranks")
class SumByGathering(Function):
    forward = staticmethod(lambda ctx, x: sum(gathered(x)))
    backward = staticmethod(lambda ctx, gradient: gradient.clone())


@wrong("sum_over_ranks", "backward pass communicates more")
class SumThatAverages(Sum):
    backward = staticmethod(lambda ctx, gradient: summed(gradient) / dist.get_world_size())


@wrong("sum_over_ranks", "divides the gradient")
class SumThatDivides(Sum):
    backward = staticmethod(lambda ctx, gradient: gradient / dist.get_world_size())


@wrong("sum_over_ranks", "changes its input")
class SumInPlace(Sum):
    forward = staticmethod(lambda ctx, x: dist.all_reduce(x) or x.clone())


@wrong("sum_over_ranks", "PyTorch's own version")
class SumFromTheLibrary(Sum):
    forward = staticmethod(lambda ctx, x: differentiable.all_reduce(x))


def share(tensor, dim):
    return tensor.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()]


class Split(nn.Module):
    """Cuts a layer down to this rank's share, and runs it between the borders."""

    way_in, way_out = staticmethod(Copy.apply), staticmethod(Sum.apply)
    cut = staticmethod(lambda tensor, dim: nn.Parameter(share(tensor, dim).clone()))

    def __init__(self, layer):
        super().__init__()
        *first, last = layer.children()
        for linear in first:
            for name, tensor in list(linear.named_parameters()):
                setattr(linear, name, self.cut(tensor, 0))
        self.layer, self.bias = layer, last.bias
        last.weight, last.bias = self.cut(last.weight, 1), None

    def forward(self, x):
        return self.way_out(self.layer(self.way_in(x))) + self.bias


@right("parallel_mlp")
@right("parallel_attention")
class InPlace(Split):
    pass


@right("parallel_mlp")
@right("parallel_attention")
class WithTheBiasOnOneRank(Split):
    def forward(self, x):
        return self.way_out(self.layer(self.way_in(x)) + self.bias * (dist.get_rank() == 0))


@wrong("parallel_mlp", "last bias once for each rank")
@wrong("parallel_attention", "last bias once for each rank")
class WithTheBiasInside(Split):
    def forward(self, x):
        return self.way_out(self.layer(self.way_in(x)) + self.bias)


@wrong("parallel_mlp", "after a step, the last bias is wrong")
class WithADividedBias(Split):
    def forward(self, x):
        return self.way_out(self.layer(self.way_in(x)) + self.bias / dist.get_world_size())


@wrong("parallel_mlp", "only the gradient through this rank's part")
@wrong("parallel_attention", "only the gradient through this rank's part")
class WithoutAWayIn(Split):
    way_in = staticmethod(lambda x: x)


@wrong("parallel_mlp", "outputs differ")
class WithoutAWayOut(Split):
    way_out = staticmethod(lambda x: x)


@wrong("parallel_mlp", "too large by a factor of the world size")
class WithLesson14sSum(Split):
    way_out = staticmethod(SumBothWays.apply)


@wrong("parallel_mlp", "more than its share")
@wrong("parallel_attention", "more than its share")
class WithViews(Split):
    cut = staticmethod(lambda tensor, dim: nn.Parameter(share(tensor, dim)))


@wrong("parallel_mlp", "no longer equals the whole layer")
class WithFrozenParts(Split):
    cut = staticmethod(lambda tensor, dim: nn.Parameter(share(tensor, dim).clone(), False))


@wrong("parallel_mlp", "don't fit together")
class CutTheOtherWay(Split):
    cut = staticmethod(lambda tensor, dim: nn.Parameter(share(tensor, dim - 1).clone()))


@wrong("parallel_mlp", "PyTorch's own version")
def from_the_library(mlp):
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    return parallel.parallelize_module(mlp, init_device_mesh("cpu", (dist.get_world_size(),)), plan)


@wrong("parallel_attention", "backward pass has more than one all-reduce")
class WithThreeWaysIn(WithoutAWayIn):
    def __init__(self, layer):
        super().__init__(layer)
        for linear in (layer.query, layer.key, layer.value):
            linear.register_forward_pre_hook(lambda _, inputs: Copy.apply(*inputs))


@wrong("parallel_attention", "isn't that of the whole layer")
class WithPartsOfHeads(Split):
    def __init__(self, layer):
        super().__init__(layer)
        layer.head_size = 2


def of_targets(scores, targets):
    columns = targets - dist.get_rank() * scores.shape[1]
    here = (columns >= 0) & (columns < scores.shape[1])
    return scores.gather(1, (columns * here)[:, None])[:, 0] * here


def losses(scores, targets, largest, add_up=Sum.apply):
    shifted = scores - largest[:, None]
    total, picked = add_up(torch.stack([shifted.exp().sum(1), of_targets(shifted, targets)]))
    return total.log() - picked


def largest_of(scores):
    return summed(scores.detach().amax(1), "MAX")


@right("parallel_cross_entropy")
def in_two_calls(scores, targets):
    return losses(scores, targets, largest_of(scores)).mean()


@right("parallel_cross_entropy")
def from_each_ranks_logarithm(scores, targets):
    own = scores.logsumexp(1)
    logarithms = gathered(own.detach())
    logarithms[dist.get_rank()] = own
    return (torch.stack(logarithms).logsumexp(0) - Sum.apply(of_targets(scores, targets))).mean()


@wrong("parallel_cross_entropy", "its own largest score")
def with_its_own_shift(scores, targets):
    return losses(scores, targets, scores.detach().amax(1)).mean()


@wrong("parallel_cross_entropy", "overflows or underflows")
def without_a_shift(scores, targets):
    return losses(scores, targets, torch.zeros(1)).mean()


@wrong("parallel_cross_entropy", "overflows or underflows")
def with_one_shift_for_all_positions(scores, targets):
    return losses(scores, targets, largest_of(scores).amax(0, keepdim=True)).mean()


@wrong("parallel_cross_entropy", "too large by a factor of the world size")
def with_lesson_14s_sum(scores, targets):
    return losses(scores, targets, largest_of(scores), SumBothWays.apply).mean()


@wrong("parallel_cross_entropy", "the sum over the positions")
def unaveraged(scores, targets):
    return losses(scores, targets, largest_of(scores)).sum()


@wrong("parallel_cross_entropy", "columns that don't have it")
def on_its_own_columns(scores, targets):
    return F.cross_entropy(scores, targets)


@wrong("parallel_cross_entropy", "for the first tokens")
def without_an_offset(scores, targets):
    return in_two_calls(scores, targets + dist.get_rank() * scores.shape[1])


@wrong("parallel_cross_entropy", "changes its arguments")
def shifting_in_place(scores, targets):
    scores -= largest_of(scores)[:, None]
    return losses(scores, targets, torch.zeros(1)).mean()


@wrong("parallel_cross_entropy", "more than three numbers")
def by_gathering_the_scores(scores, targets):
    pieces = gathered(scores.detach())
    pieces[dist.get_rank()] = scores
    return F.cross_entropy(torch.cat(pieces, 1), targets)
