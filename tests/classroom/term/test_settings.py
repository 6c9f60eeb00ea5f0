"""term.toml: what it means, and what is refused."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.release.points import points_in_force
from ddpgrade.classroom.term.settings import Penalty, Term
from ddpgrade.classroom.term.settings_file import BadSettings, read_term
from tests.classroom.tiny_course import REPOSITORY, configure, empty_course

LESSONS = ["01_process_groups", "02_wrapping", "03_samplers", "04_training_step"]
(EXAMPLE,) = re.findall(r"(?s)```toml\n(.*?)```", (REPOSITORY / "docs" / "term.md").read_text())


def read(folder, content):
    (folder / "term.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_term(folder / "term.toml", LESSONS)


def test_the_shipped_file_changes_nothing_and_its_comments_are_settings(tmp_path):
    for folder in (tmp_path, REPOSITORY):
        assert read_term(folder / "term.toml", LESSONS) == Term()
    uncommented = re.sub(r"(?m)^# (?=\[|\w+ =)", "", (REPOSITORY / "term.toml").read_text())
    assert read(tmp_path, uncommented).penalty == read(tmp_path, EXAMPLE).penalty is not None


def test_the_manuals_example_means_what_the_manual_says(tmp_path):
    term = read(tmp_path, EXAMPLE)
    assert [term.taught(lesson) for lesson in LESSONS] == [True, True, True, False]
    assert [term.out_of(lesson) for lesson in LESSONS[:2]] == [20, 100]
    assert term.due(LESSONS[0]) == datetime(2027, 3, 14, 22, 59, tzinfo=UTC)
    late = [timedelta(minutes=10), timedelta(hours=1), timedelta(weeks=1)]
    assert [90 - term.penalty.points_lost(90, 100, each) for each in late] == [90, 80, 40]

    (empty_course(tmp_path / "course") / "source").symlink_to(REPOSITORY / "source")
    (tmp_path / "course" / "term.toml").write_text(EXAMPLE)
    points = points_in_force(Course.open(tmp_path / "course"), LESSONS[0], LESSONS[0])
    changed = ["global_mean_visible", "global_mean_hidden", "q_local_rank_test"]
    assert [points[name] for name in changed] == [3, 3, 0] and sum(points.values()) == 25


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_file_as_windows_saves_it(tmp_path, encoding):
    saved = f"# Prüfung\n{EXAMPLE}".replace("\n", "\r\n").encode(encoding)
    assert read(tmp_path, saved) == read(tmp_path, EXAMPLE)


def test_a_time_without_quotes_is_read_like_any_other(tmp_path):
    unquoted = EXAMPLE.replace('"2027-03-14 23:59"', "2027-03-14 23:59:00")
    assert read(tmp_path, unquoted).due(LESSONS[0]) == read(tmp_path, EXAMPLE).due(LESSONS[0])


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("version = 1", "version = 2", "has version 2"),
        ("version = 1", "version 1", "not valid TOML.*line 1"),
        ("timezone", "time_zone", "time_zone is no setting. Did you mean timezone"),
        ("/Berlin", "/Berln", "timezone is 'Europe/Berln'.*Did you mean Europe/Berlin"),
        ('timezone = "Europe/Berlin"', "", "01_process_groups.due .* has no time zone"),
        ('"2027-03-14 23:59"', "2027-03-14", "due .* is incomplete"),
        ("02_wrapping", "02_wraping", "no master.*Did you mean 02_wrapping"),
        ("lessons.01_process_groups", "lessons.01", "lesson '01', which has no master"),
        ("out_of = 100", "out_of = 0", "out_of is 0.*greater than 0"),
        ("out_of = 100", "out_of = true", "out_of is True"),
        ("out_of = 100", "out_of = nan", "out_of is nan"),
        ("global_mean = 6", "global_mean = -1", "points.global_mean is -1"),
        ("max_percent = 50", "rule = 'zero'", "late has rule"),
        ("max_percent = 50", "taught = []", "Move taught above"),
        ("percent_per_day = 10", "", "late needs percent_per_day"),
        ("percent_per_day = 10", "percent_per_day = '10%'", "percent_per_day is '10%'"),
    ],
)
def test_a_mistake_is_named(tmp_path, right, wrong, cause):
    with pytest.raises(BadSettings, match=cause):
        read(tmp_path, EXAMPLE.replace(right, wrong))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(0, 20), st.integers(-2, 12), st.integers(-1, 1), st.sampled_from([0, 15]))
def test_a_penalty_is_the_days_begun_counted_one_by_one(score, days, second, grace):
    late = timedelta(days=days, minutes=grace, seconds=second)
    begun = sum(late > timedelta(days=day, minutes=grace) for day in range(20))
    daily = Penalty(percent_per_day=10, max_percent=70, grace_minutes=grace)
    assert daily.points_lost(score, 20, late) == min(score, 2 * begun, 14)
    zero = Penalty(rule="zero", grace_minutes=grace)
    assert zero.points_lost(score, 20, late) == (score if begun else 0)


def test_the_settings_may_import_from_the_courses_folder(tmp_path):
    root = empty_course(tmp_path / "course")
    (root / "seconds_of_this_course.py").write_text("TIMEOUT = 7")
    configure(root, "from seconds_of_this_course import TIMEOUT", "c.Execute.timeout = TIMEOUT")
    assert Course.open(root).config.Execute.timeout == 7
