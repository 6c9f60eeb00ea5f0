"""The zip's own `setup.sh` and `run_autograder`, in a stand-in for Gradescope."""

import json
import shutil

import pytest

from tests.classroom.autograde.needs import needs_bubblewrap, needs_root
from tests.classroom.gradescope.stand_in import Gradescope, scores, seen_by_student
from tests.classroom.mishaps import add, edit
from tests.classroom.mishaps import results as graded_here
from tests.classroom.tiny_course import (
    CHECKED,
    LESSON,
    RIGHT,
    configure,
    ddpgrade,
    hand_in,
    ready_course,
)

pytestmark = [needs_root, needs_bubblewrap, pytest.mark.slow]

SEED = "73019"
WITH_RANKS = f"""\
{CHECKED}
# %% solution="total"
def total(value):
    ### BEGIN SOLUTION
    import torch.distributed as dist

    dist.all_reduce(value)
    return value.item() * int(open("one.txt").read())
    ### END SOLUTION


# %% test="total_visible" points=2
from ddpgrade import check

check("total", total)

# %% test="total_hidden" points=2
### BEGIN HIDDEN TESTS
check("total", total, seed={SEED}, world_sizes=(3,))
### END HIDDEN TESTS
"""
CHECKS = """\
from ddpgrade.kit import PerRank, exercise
from ddpgrade.kit.expect import expect_all

@exercise(world_sizes=(2,))
def total(trial):
    values = PerRank(trial.randn(1) for _ in trial.ranks)
    expect_all(trial.call(values, returns=float), sum(values).item(), "sum")
"""
TOTAL = """\
import torch.distributed as dist
def total(value):
    dist.all_reduce(value)
    return value.item() * {}
"""
LOOK_AROUND = """\
import json, os

def works(path, mode):
    try:
        os.listdir(path) if mode == "list" else open(path, mode).close()
    except OSError:
        return False
    return True

tries = [
    ("/opt/ddpgrade/venv/pyvenv.cfg", "r"), ("/opt/ddpgrade/venv/pyvenv.cfg", "a"),
    ("/autograder", "list"), ("/autograder/source", "list"), ("/autograder/run_autograder", "a"),
    ("/autograder/source/course/source/01_sums/01_sums.ipynb", "r"),
    ("/autograder/submission_metadata.json", "r"), ("/autograder/results/results.json", "r"),
    ("/autograder/results/results.json", "w"), ("/autograder/results/other", "w"),
]
def double(x):
    raise ValueError(json.dumps([os.getuid() > 0, *(each for each in tries if works(*each))]))
"""


def zip_of(course):
    assert ddpgrade(course, "gradescope", LESSON).exit_code == 0
    return course / f"{LESSON}-gradescope.zip"


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    """Its settings ask for no isolation, which must not hold on Gradescope."""
    root = ready_course(tmp_path_factory.mktemp("course") / "course", CHECKED)
    configure(root, "c.Sandbox.enabled = False", "c.Execute.timeout = 5")
    zip_of(root)
    return root


@pytest.fixture(scope="module")
def built(course, tmp_path_factory):
    gradescope = Gradescope(tmp_path_factory.mktemp("gradescope"))
    gradescope.upload(course / f"{LESSON}-gradescope.zip")
    done = gradescope.set_up()
    assert done.returncode == 0 and "Set Autograder Points to 6.5." in done.stdout, done
    return gradescope


@pytest.fixture
def gradescope(built, course):
    built.upload(course / f"{LESSON}-gradescope.zip")
    return built


def cause_of(results):
    """Why there is no score, which the student must be told in place of a 0."""
    seen = seen_by_student(results)
    assert seen.startswith('[null, "NOT GRADED') and not scores(results)
    return results["extra_data"]["cause"]


def test_scores_equal_those_of_ddpgrade_grade_and_hidden_tests_show_nothing(gradescope, tmp_path):
    course = ready_course(tmp_path / "course", WITH_RANKS)
    (course / "source" / LESSON / "checks.py").write_text(CHECKS)
    (course / "source" / LESSON / "one.txt").write_text("1")
    (course / "term.toml").write_text(f"out_of = 100\nlessons.{LESSON}.points.total = 7")
    only_visible = {"double": "double = lambda x: 4", "q_fruit": "q_fruit = 'pear'"}
    answers = {
        "right": RIGHT | {"total": TOTAL.format("int(open('one.txt').read())")},
        "partly": only_visible | {"total": TOTAL.format("(dist.get_world_size() == 2)")},
        "blank": {},
    }
    folders = {name: hand_in(course, name, each).parent for name, each in answers.items()}
    assert ddpgrade(course, "grade", LESSON, "--jobs=1").exit_code == 0
    gradescope.upload(zip_of(course))

    results = {name: gradescope.submit(folder) for name, folder in folders.items()}

    here = {name: result.score for name, result in graded_here(course).items()}
    assert {name: each["score"] for name, each in results.items()} == here
    assert here == {"right": 100, "partly": pytest.approx(100 * 5.5 / 13.5), "blank": 0}
    assert seen_by_student(results["right"]) == seen_by_student(results["partly"])
    assert "not written yet" in seen_by_student(results["blank"])
    assert not any(secret in json.dumps(results) for secret in (SEED, "quince"))


def test_students_code_reaches_nothing_of_the_autograders(gradescope, course):
    results = gradescope.submit(hand_in(course, "curious", {"double": LOOK_AROUND}).parent)
    reached = json.loads(results["tests"][0]["output"].partition("ValueError: ")[2])
    assert reached == [True, ["/opt/ddpgrade/venv/pyvenv.cfg", "r"]]


def test_a_zipped_notebook_that_hangs_and_kills_its_kernel_keeps_its_points(
    gradescope, course, tmp_path
):
    kill = add("import os\nos.kill(os.getpid(), 9)", before="double")
    notebook = edit(hand_in(course, "unlucky", RIGHT), kill, add("while True: pass"))
    shutil.make_archive(tmp_path / "upload" / "work", "zip", notebook.parent)

    results = gradescope.submit(tmp_path / "upload")

    assert results["score"] == 6.5
    for note in ("work.zip", "ended the kernel", "interrupted after 5 s"):
        assert note in results["output"]


def test_a_missing_notebook_is_for_the_student_to_mend(gradescope, tmp_path):
    (tmp_path / "answers.pdf").touch()
    results = gradescope.submit(tmp_path)
    assert cause_of(results) == "files" and "answers.pdf" in results["output"]


def test_running_out_of_time_is_no_score(gradescope, course):
    script = gradescope.root / "run_autograder"
    script.write_text(script.read_text().replace("minutes=10", "minutes=0.6"))
    hangs = [add("while True: pass", before="double")] * 3
    results = gradescope.submit(edit(hand_in(course, "slow", RIGHT), *hangs).parent)
    assert cause_of(results) == "time"


def test_a_small_container_and_a_kill_for_memory_are_no_score(gradescope, course):
    events, limit = gradescope.cgroup / "memory.events", gradescope.cgroup / "memory.max"
    counted = add("print('oom_kill 2', file=open('/sys/fs/cgroup/memory.events', 'w'), flush=True)")
    folder = edit(hand_in(course, "large", RIGHT), counted).parent
    limit.write_text(str(768 << 20))
    results = gradescope.submit(folder)
    assert cause_of(results) == "memory" and "768 MB" in results["output"]

    limit.write_text(str(3072 << 20))
    events.write_text("oom_kill 1\n")
    events.chmod(0o666)
    gradescope.cgroup.chmod(0o755)
    assert cause_of(gradescope.submit(folder)) == "memory"
    assert events.read_text() == "oom_kill 2\n"


def test_nothing_is_graded_without_isolation(gradescope, course):
    folder = hand_in(course, "ada", RIGHT).parent
    results = gradescope.submit(folder, capabilities=["CHOWN", "DAC_OVERRIDE", "FOWNER"])
    assert cause_of(results) == "autograder"
    assert "Root can't start" in results["tests"][-1]["output"]


@pytest.mark.parametrize("victim", ["getpid", "getppid"])
def test_a_grader_that_is_killed_leaves_results(gradescope, course, victim):
    configure(gradescope.root / "source" / "course", f"import os; os.kill(os.{victim}(), 9)")
    results = gradescope.submit(hand_in(course, "ada", RIGHT).parent)
    assert cause_of(results) == "autograder"
    assert ("code -9" in results["tests"][-1]["output"]) == (victim == "getpid")


def test_the_image_is_refused_if_the_master_fails_in_it(gradescope, tmp_path):
    needy = CHECKED.replace("return x + x", "import only_on_my_laptop")
    gradescope.upload(zip_of(ready_course(tmp_path / "course", needy)))
    done = gradescope.set_up()
    assert done.returncode == 1 and "only_on_my_laptop" in done.stdout
