"""SyncBatchNorm for the CPU, where PyTorch has no kernels for it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        total = tensor.detach().clone()
        with torch.no_grad():
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(grad, context.group), None


def forward(layer: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
    """A training pass with the statistics of all ranks: one collective, and one in backward."""
    channels = input.shape[1]
    others = [0, *range(2, input.dim())]
    per_channel = [1, channels] + [1] * (input.dim() - 2)
    values = input.double()  # a variance from sums of squares needs the digits
    count = values.new_full((1,), input.numel() // channels)
    local = torch.cat([values.sum(others), values.square().sum(others), count])
    sums, squares, count = _SumOverRanks.apply(local, layer.process_group).split(channels)
    mean = sums / count
    variance = (squares / count - mean.square()).clamp(min=0)

    if layer.running_mean is not None and layer.running_var is not None:
        assert layer.num_batches_tracked is not None
        with torch.no_grad():
            batches = layer.num_batches_tracked.add_(1)
            weight = 1 / batches.item() if layer.momentum is None else layer.momentum
            unbiased = variance * count / (count - 1)
            for running, new in ((layer.running_mean, mean), (layer.running_var, unbiased)):
                running.lerp_(new.to(running.dtype), weight)

    output = (values - mean.view(per_channel)) / (variance.view(per_channel) + layer.eps).sqrt()
    if layer.weight is not None:
        output = output * layer.weight.view(per_channel)
    if layer.bias is not None:
        output = output + layer.bias.view(per_channel)
    return output.to(input.dtype)
