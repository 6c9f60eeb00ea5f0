from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddplab import launch
from ddplab.instrument import checksums
from ddplab.instrument.schedule import LONGEST_GAP, is_examined

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn]
DTYPES += [torch.complex64, torch.complex128, torch.int64, torch.uint8]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(DTYPES), st.lists(st.integers(1, 4), max_size=4), st.randoms())
def test_a_checksum_follows_the_values_and_not_their_layout(dtype, shape, random):
    generator = torch.Generator().manual_seed(random.randrange(1000))
    tensor = torch.randint(1, 4, shape, generator=generator).float().to(dtype)
    order = random.sample(range(len(shape)), len(shape))
    back = [order.index(axis) for axis in range(len(shape))]
    relaid = tensor.permute(order).contiguous().permute(back)
    changed = tensor.clone()
    changed.view(-1)[random.randrange(tensor.numel())] = 8

    same, again, other = checksums.of_state([tensor, relaid, changed])
    assert same == again != other
    assert checksums.of_value(tensor) == checksums.of_value(relaid) != checksums.of_value(changed)
    assert checksums.sum_on_device(checksums._bits(relaid)) == same  # the way of a GPU's tensors


def test_what_cannot_be_read_is_left_alone():
    freed = torch.ones(4)
    assert checksums.of_state([freed]) != (0,) != (checksums.of_value(freed),)
    freed.untyped_storage().resize_(0)  # which reading it hasn't forbidden
    unreadable = [freed, torch.ones(2, device="meta"), torch.eye(2).to_sparse(), None]
    assert checksums.of_state(unreadable) == (0, 0, 0, 0)


@pytest.mark.parametrize("on_device", [False, True])
def test_a_large_bfloat16_parameter_is_summed_without_a_copy(on_device):
    def peak_growth():
        import resource

        parameter = torch.ones(4000, 6000, dtype=torch.bfloat16).T  # 48 MB
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if on_device:
            checksums.sum_on_device(checksums._bits(parameter))
        else:
            checksums.of_state([parameter])
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000

    pytest.importorskip("resource")
    assert launch(peak_growth, world_size=1).results[0] < 40


def test_steps_are_examined_less_often_but_never_far_apart():
    examined = [step for step in range(1, 5000) if is_examined(step)]
    assert examined[:34] == [*range(1, 33), 36, 40]
    assert max(b - a for a, b in pairwise(examined)) == LONGEST_GAP
