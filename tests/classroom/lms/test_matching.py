import pytest

from tests.classroom.downloads import (
    FIRST,
    NOTEBOOK,
    collect,
    due_date,
    handed_in,
    in_doubt,
    set_due_date,
    solved,
    untouched,
)
from tests.classroom.rosters import PEOPLE, WORKSHEET, enrol, zipped
from tests.classroom.tiny_course import LESSON, ddpgrade, exported

WITH_WORKSHEET = ("--times=sheet.csv", "--timezone=Europe/Berlin")


@pytest.fixture
def moodle(empty):
    enrol(empty, PEOPLE)
    (empty / "sheet.csv").write_text(WORKSHEET)
    return empty


def from_moodle(*senders):
    return {f"{sender}_assignsubmission_file/{NOTEBOOK}": sender for sender in senders}


def test_names_with_the_same_words_are_not_graded_until_the_worksheet_tells(moodle):
    members = from_moodle("Wei Li_71", "Li Wei_72")
    assert collect(moodle, members).exit_code == 1
    assert in_doubt(moodle) == ["li", "wei"]
    assert exported(moodle)["wei", LESSON] == ("", "6.5", "not graded")

    assert collect(moodle, members, *WITH_WORKSHEET).exit_code == 0
    assert handed_in(moodle, "wei")[NOTEBOOK] == "Wei Li_71" and not in_doubt(moodle)
    assert collect(moodle, members).exit_code == 0


def test_the_worksheets_extension_is_granted_and_its_draft_is_named(moodle):
    set_due_date(moodle)
    said = collect(moodle, from_moodle("Wei Li_71", "Li Wei_72"), *WITH_WORKSHEET).stdout
    assert "due 2026-03-14 23:00 UTC" in said and "wei: new\n" in said
    assert "li: new, a draft" in said
    assert due_date(moodle, "wei") == "2026-03-20 22:59 UTC"

    ddpgrade(moodle, "collect", LESSON, "--undo")
    assert due_date(moodle, "wei") == "2026-03-14 23:00 UTC"
    set_due_date(moodle, "2026-04-01 00:00 UTC", "wei")
    collect(moodle, from_moodle("Wei Li_71"), *WITH_WORKSHEET)
    assert due_date(moodle, "wei") == "2026-04-01 00:00 UTC"


def test_another_assignments_worksheet_is_refused(moodle):
    done = collect(moodle, from_moodle("Cy Cedar_173"), *WITH_WORKSHEET)
    assert "different assignments" in done.stderr and not (moodle / "submitted").exists()


@pytest.mark.parametrize("options", [(), WITH_WORKSHEET])
def test_a_moodle_group_goes_to_no_participant(moodle, options):
    done = collect(moodle, from_moodle("Team Red_73"), *options)
    assert done.exit_code == 1 and "Groups aren't supported" in done.stdout
    assert not (moodle / "submitted").exists() and in_doubt(moodle) == ["cy", "li", "wei"]


def test_a_canvas_groups_members_get_no_zero(course):
    done = collect(course, {f"group1_101_9001_{NOTEBOOK}": "ours"})
    assert done.exit_code == 1 and "is a group's submission" in done.stdout
    assert not (course / "submitted").exists() and in_doubt(course) == ["student01", "student02"]
    collect(course, {"student01.ipynb": "ours", "student02.ipynb": "ours"})
    assert not in_doubt(course)


def test_a_name_that_may_be_a_groups_holds_back_zeros_until_it_is_ignored(course):
    members = {f"theowls_101_9001_{NOTEBOOK}": "ours"}
    assert "may be a group's" in collect(course, members).stdout
    assert handed_in(course, "student01") == {NOTEBOOK: "ours"} and in_doubt(course) == [
        "student02"
    ]
    assert "wasn't" in ddpgrade(course, "collect", LESSON, "--ignore=owls").stderr
    assert ddpgrade(course, "collect", LESSON, "--ignore=theowls_101").exit_code == 0
    assert "group" not in collect(course, members).stdout and not in_doubt(course)


def test_only_those_who_may_own_a_stray_file_are_in_doubt(course):
    collect(course, {FIRST: "a", f"who_555_1_{NOTEBOOK}": "?", "index.html": ""})
    assert not in_doubt(course)
    collect(course, {"studnet02.ipynb": "b"})
    assert in_doubt(course) == ["student02"]
    enrol(course, "id\nstudent03\nstudent04\n")
    collect(course, {"student02.ipynb": "b"})
    enrol(course, "id,lms_user_id\nstudent03,555\n")
    collect(course, {f"who_555_1_{NOTEBOOK}": "?"})
    assert not in_doubt(course)


def uploads(course):
    blank, right = untouched(course), solved(course)
    archive = zipped(course.parent / "w.zip", {f"ddp/{LESSON}/{NOTEBOOK}": right}).read_bytes()
    whole = {f"ddp/{LESSON}/{NOTEBOOK}": blank, f"ddp/Copy of {NOTEBOOK}": right}
    return {
        f"a/{NOTEBOOK}": blank,
        "a/work.zip": archive,
        f"b/{LESSON}/{NOTEBOOK}": blank,
        f"b/Copy of {NOTEBOOK}": right,
        f"c/{LESSON}/{NOTEBOOK}": blank,
        "c/work.zip": archive,
        "d/all.zip": zipped(course.parent / "w.zip", whole).read_bytes(),
    }


def test_no_copy_of_the_work_is_dropped(empty):
    assert collect(empty, uploads(empty)).exit_code == 0
    for student in "abcd":
        copies = set(handed_in(empty, student).values())
        assert copies == {untouched(empty), solved(empty)}


@pytest.mark.slow
def test_the_solved_copy_earns_the_points(empty):
    collect(empty, uploads(empty))
    ddpgrade(empty, "grade", LESSON)
    assert list(exported(empty).values()) == [("6.5", "6.5", "graded")] * 4
