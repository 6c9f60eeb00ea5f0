import zlib

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddplab.instrument.tallies import IndexTally


def summary(size, batches):
    reading = IndexTally(range(size), size, sampler=None)
    for batch in batches:
        reading.request(batch)
        reading.deliver(None)
    return reading.summary()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    size=st.integers(1, 30_000),
    reads=st.integers(1, 30_000),
    batch=st.integers(50, 9000),
    form=st.sampled_from([numpy.ndarray.tolist, numpy.array, torch.tensor, list]),
)
def test_a_summary_depends_on_the_indices_and_not_on_their_batches(size, reads, batch, form):
    indices = numpy.random.default_rng(size).integers(size, size=reads)
    found = summary(size, [form(indices[at : at + batch]) for at in range(0, reads, batch)])
    seen = numpy.flatnonzero(numpy.unpackbits(numpy.frombuffer(found.seen, numpy.uint8)))
    assert seen.tolist() == sorted(set(indices.tolist()))
    assert (found.reads, found.order) == (reads, zlib.crc32(indices.tobytes()))


@pytest.mark.parametrize("odd", [[-1], [10], [2**70], ["a"], [1.5], [], [True], [(1, 2), (3,)]])
def test_indices_that_are_not_positions_get_no_summary(odd):
    assert summary(10, [[0, 1], odd, [2, 3]]) is None
