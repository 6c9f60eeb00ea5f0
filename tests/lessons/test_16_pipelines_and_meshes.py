"""What lesson 16 says without showing it, and what must hold for any timings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddplab.plots.pipelines import ends_of
from tests.lessons.timing_cells import fixtures_for
from tests.masters.lessons import answers_module

pytestmark = pytest.mark.lessons

answers = answers_module("16_pipelines_and_meshes")
timing_cells, cell = fixtures_for("16_pipelines_and_meshes")


def test_the_bubble_is_at_least_the_formulas(cell):
    bubbles = cell.evaluate("bubbles")
    assert sorted(map(int, bubbles)) == [1, 6, 16]
    assert all(3 / (int(count) + 3) <= bubble < 1 for count, bubble in bubbles.items())
    assert cell.pictures == 1


def test_1f1b_has_fewer_micro_batches_in_flight(cell):
    assert [line.partition("stage ")[2] for line in cell.lines] == [
        "[16, 16, 16, 16]",
        "[4, 3, 2, 1]",
    ]
    assert cell.pictures == 1


@given(st.integers(1, 8), st.integers(1, 12))
def test_both_schedules_take_the_slots_of_the_formula(stages, count):
    gpipe = ["F" * count + "B" * count] * stages
    for orders in (gpipe, [answers.by_counting(n, stages, count) for n in range(stages)]):
        assert max(ends_of(orders).values()) == 3 * (count + stages - 1)


def test_orders_that_wait_for_each_other_are_refused():
    with pytest.raises(ValueError, match="wait for ever"):
        ends_of(["FBFB", "FFBB"])
