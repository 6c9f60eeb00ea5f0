"""One class, in which everyone has the right answers and something went wrong."""

import os
import shutil
import zipfile

import pytest

from tests.classroom.mishaps import (
    add,
    delete,
    edit,
    feedback,
    move,
    paste,
    results,
    strip,
    update,
)
from tests.classroom.tiny_course import (
    LESSON,
    MASTER,
    RIGHT,
    configure,
    ddpgrade,
    exported,
    hand_in,
    ready_course,
)

GIVEN = """
# %%
def twice(x):
    return x * 2


factors = []
factors.append(2)
print("a demonstration")

# %%
from pathlib import Path

Path("made.txt").write_text("2")

"""
LESSON_TEXT = MASTER.replace('\n# %% solution="double"', GIVEN + '# %% solution="double"')
STARTER = "def double(x):\n    # YOUR CODE HERE\n    raise NotImplementedError()"
COLAB = "from google.colab import drive\ndrive.mount('/content/drive')\n%tensorflow_version 2.x\n"
WARN = "import sys, warnings; warnings.warn('old'); print('careful', file=sys.stderr)"


def double(body):
    return update("double", source=f"def double(x):\n    {body}")


def delete_given(cells):
    cells[:] = [cell for cell in cells if "def twice" not in "".join(cell["source"])]


def head_given(cells):
    given = next(cell for cell in cells if "def twice" in "".join(cell["source"]))
    given["source"] = COLAB + "".join(given["source"])


# Each student's edits, and words from the notes. Starting a kernel is what takes the time, so
# accidents that can't hide one another share a student.
RECOVERED = {
    "copied": ([paste("double"), paste("double_hidden"), paste("q_fruit_test")], "in 2 cells"),
    "split": (
        [double("y = x"), paste("double", STARTER), paste("double", "    return 2 * y")],
        "in 3 cells",
    ),
    "deleted": (
        [double("return twice(x)"), delete_given, delete("double_hidden")],
        "restored as released: double_hidden",
    ),
    "moved": (
        [move("double_visible", before="double"), update("q_fruit", cell_type="markdown")],
        "double_visible was moved back",
    ),
    "stripped": ([delete("double_visible"), strip], "lost nbgrader's metadata"),
    "noisy": (
        [double(f"{WARN}; print('x' * 20_000_000); return 2 * x"), add("exit()", before="double")],
        "was cut short",
    ),
    "helper_below": (
        [double("return mine(x)"), add("def mine(x):\n    return factors[0] * x")],
        "passed once later cells had run",
    ),
    "colab": (
        [
            head_given,
            update(
                "double", source=f"%%capture\n{COLAB}double = lambda x: twice(x) * len(factors)"
            ),
            add("absent\ndouble = None", before="double_visible"),
        ],
        "line 1 of cell 3 of the notebook raises ModuleNotFoundError",
    ),
    "file_of_a_demo": ([double("return int(open('made.txt').read()) * x")], ""),
    "crash": (
        [double("return mine(x)"), add("import os\nos._exit(1)\nmine = lambda x: 2 * x", "double")],
        "ended the kernel, so only its definitions were run",
    ),
}
NOT_GRADED = {
    "a_corrupt": "not valid JSON",
    "a_link": "links aren't followed",
    "a_other_lesson": "another lesson's notebook",
    "a_star*": "wildcards",
    "a_timestamp": "'last week', which is no time",
    "a_two_versions": "different answers",
}


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    """The class, graded once. The hopeless submissions sort before the others."""
    course = ready_course(tmp_path_factory.mktemp("accidents") / "my course", LESSON_TEXT)
    for student, (changes, _) in RECOVERED.items():
        edit(hand_in(course, student, RIGHT), *changes)

    # The download that was worked on lies beside the untouched one, and names another kernel.
    work = hand_in(course, "renamed", RIGHT)
    work.with_stem(f"{LESSON} (1)").write_text(work.read_text().replace('"python3"', '"my-env"'))
    hand_in(course, "renamed", {})

    work = edit(hand_in(course, "zipped", RIGHT), double("return x * int(open('n.txt').read())"))
    with zipfile.ZipFile(work.with_name("work.zip"), "w") as archive:
        archive.write(work, f"work/{work.name}")
        archive.writestr("work/n.txt", "2")
    hand_in(course, "zipped", {})

    work = hand_in(course, "no_folder", RIGHT)
    work.rename(work.parent.with_name(f"Copy of {work.name}"))
    shutil.rmtree(work.parent)

    files = {student: hand_in(course, student, RIGHT) for student in NOT_GRADED}
    files["a_corrupt"].write_text("{")
    files["a_link"].unlink()
    files["a_link"].symlink_to(course / "source" / LESSON / f"{LESSON}.ipynb")
    other = files["a_other_lesson"]
    other.write_text(other.read_text().replace("double", "half").replace("q_fruit", "q_tree"))
    files["a_timestamp"].with_name("timestamp.txt").write_text("last week")
    shutil.copy(files["a_two_versions"], files["a_two_versions"].with_stem("draft"))
    edit(files["a_two_versions"], double("return x")).rename(
        files["a_two_versions"].with_stem("final")
    )
    done = ddpgrade(course, "grade", LESSON)
    return course, done, results(course)


@pytest.mark.parametrize("student", RECOVERED)
def test_an_accident_costs_nothing_and_is_noted(graded, student):
    result = graded[2][student]
    assert (result.status, result.score) == ("graded", 6.5), result
    assert RECOVERED[student][1] in "\n".join(result.notes)


def test_the_work_is_found_under_another_name_and_kernel(graded):
    course, done, by_student = graded
    assert by_student["renamed"].score == 6.5
    for text in (done.stdout, feedback(course, "renamed")):
        assert f"{LESSON} (1).ipynb was graded in place of" in text
        assert "my-env" in text


def test_the_work_is_found_in_a_zip_and_runs_beside_its_files(graded):
    assert graded[2]["zipped"].score == 6.5


def test_the_work_is_found_one_folder_up_even_without_the_lessons_folder(graded):
    assert graded[2]["no_folder"].score == 6.5


def test_a_huge_line_is_not_kept(graded):
    assert (graded[0] / "autograded/noisy" / LESSON / f"{LESSON}.ipynb").stat().st_size < 100_000
    assert "calls exit()" in "\n".join(graded[2]["noisy"].notes)


@pytest.mark.parametrize("student", NOT_GRADED)
def test_what_is_beyond_recovery_has_a_reason_and_no_score(graded, student):
    course, done, by_student = graded
    result = by_student[student]
    assert (result.status, result.score) == ("not graded", None)
    assert NOT_GRADED[student] in result.reason
    assert f"{student}: not graded: {result.reason}" in done.stdout
    assert not (course / "feedback" / student / LESSON).exists()


def test_the_command_and_the_export_show_who_needs_attention(graded):
    course, done, _ = graded
    assert done.exit_code == 1
    assert f"Not graded: {', '.join(NOT_GRADED)}" in done.stdout
    assert exported(course)["a_corrupt", LESSON] == ("", "6.5", "not graded")


def test_a_folder_name_that_is_no_text_stops_nothing(tmp_path):
    course = ready_course(tmp_path / "course")
    hand_in(course, os.fsdecode("zoë".encode("latin-1")), RIGHT)
    assert "zo?: not graded: the id" in ddpgrade(course, "grade", LESSON).stdout
    assert exported(course) == {("zo?", LESSON): ("", "6.5", "not graded")}


@pytest.mark.slow
def test_a_hang_costs_only_the_test_that_hangs(tmp_path):
    course = ready_course(tmp_path / "course")
    configure(course, "c.Execute.timeout = 4")
    deaf = "import signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\ntime.sleep(600)"
    edit(hand_in(course, "deaf", RIGHT), add(deaf, before="double"))
    hang = "import time\ntime.sleep(600)\ndef mine(x):\n    return 2 * x"
    edit(hand_in(course, "scratch", RIGHT), double("return mine(x)"), add(hang, before="double"))
    edit(hand_in(course, "answer", RIGHT), double("__import__('time').sleep(x - 2); return 2 * x"))

    assert ddpgrade(course, "grade", LESSON, "--jobs=3").exit_code == 0

    found = results(course)
    assert {name: r.score for name, r in found.items()} == {
        "answer": 3.5,
        "deaf": 6.5,
        "scratch": 6.5,
    }
    assert "ignored an interrupt" in found["deaf"].notes[0]
    assert "interrupted after 4 s" in found["scratch"].notes[0]
    assert "interrupted after 4 s" in found["answer"].exercises[0].diagnosis
