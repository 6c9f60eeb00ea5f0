"""Keeping a visible check's latest outcome for `ddplab progress`. Grading never reads it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ddpgrade.checking.verdict import CheckFailed
from ddplab.course import progress_file
from ddplab.course.folders import students_folder
from ddplab.display import show_note


@contextmanager
def remembered(name: str, outcome: str, visible: bool) -> Iterator[None]:
    """Store `{outcome: True}` if the block ends well, and False if it fails or is interrupted."""
    folder = students_folder() if visible else None

    def store(value: bool) -> None:
        if folder and (notice := progress_file.write(folder, "exercises", name, {outcome: value})):
            show_note(notice, "caution")

    try:
        yield
    except (CheckFailed, KeyboardInterrupt):
        store(False)
        raise
    store(True)
