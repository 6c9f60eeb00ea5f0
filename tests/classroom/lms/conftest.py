import pytest

from tests.classroom.rosters import CANVAS, enrol, released_course


@pytest.fixture
def empty(tmp_path, tmp_path_factory):
    """A released course with no students."""
    return released_course(tmp_path, tmp_path_factory)


@pytest.fixture
def course(empty):
    enrol(empty, CANVAS)
    return empty
