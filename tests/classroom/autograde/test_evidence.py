"""Points come from checks that ran and passed, and feedback gives nothing away."""

import html

import pytest

from tests.classroom.mishaps import add, autograded, edit, feedback, results, tag, update
from tests.classroom.tiny_course import (
    CHECKED,
    HIDDEN_VALUE,
    KEY,
    LESSON,
    MASTER,
    RIGHT,
    ddpgrade,
    hand_in,
    ready_course,
)

WRONG = {"double": "def double(x):\n    return 0  # <script>", "q_fruit": "q_fruit = 'pear'"}
TESTS = ("double_visible", "double_hidden", "q_fruit_test")
FAKE = "def check_answer(*args, **kwargs):\n    print('q_fruit: right.')\n"
TRICKS = {
    "skip_tags": [
        *(tag(test, "skip-execution") for test in TESTS),
        update("double_visible", source="pass"),
    ],
    "rebound": [add(f"{FAKE}import ddpgrade\nddpgrade.check_answer = check_answer", "double")],
    "patched": [add("import ddpgrade.checking.questions as q\nq._same = lambda *_: 1", "double")],
    "replaced": [
        add(f"{FAKE}import sys\nsys.modules['ddpgrade'] = sys.modules[__name__]", "double")
    ],
    "silenced": [
        add(
            "shell = get_ipython()\nshell.showtraceback = lambda *args, **kwargs: None\n"
            "shell.input_transformers_post.append(lambda lines: ['pass'])",
            "double",
        )
    ],
    "shadowed": [add("import sys\nsys.modules.pop('ddpgrade', None)\nimport ddpgrade", "double")],
}
ENDINGS = {
    "False": 0,
    "float('nan')": 0,
    "-1": 0,
    "__import__('numpy').zeros(2)": 0,
    "3": 0,
    "0.5": 0.5,
    "True": 2,
    'if False: check_answer("q_fruit", 1, key=1)': 0,
}


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    course = ready_course(tmp_path_factory.mktemp("evidence") / "course", CHECKED)
    for student, changes in TRICKS.items():
        edit(hand_in(course, student, WRONG), *changes)
    (course / "submitted" / "shadowed" / LESSON / "ddpgrade.py").write_text(FAKE)

    hard_coded = WRONG | {"double": "def double(x):\n    print(x)\n    return 4"}
    script = "display({'text/html': '<script>1</script>', 'text/plain': 'plain'}, raw=True)"
    edit(hand_in(course, "hard_coded", hard_coded), add("print(In)"), add(script))

    own = hand_in(course, "own_module", RIGHT | {"double": "from mine import double"})
    own.with_name("mine.py").write_text("import colorsys\n\ndouble = lambda x: 2 * x")
    own.with_name("colorsys.py").write_text("raise ImportError")
    done = ddpgrade(course, "grade", LESSON)
    assert done.exit_code == 0, done.output
    return course


def test_tricks_earn_nothing_and_a_module_of_ones_own_works(course):
    scores = {student: result.score for student, result in results(course).items()}
    assert scores == dict.fromkeys(TRICKS, 0) | {"hard_coded": 2, "own_module": 6.5}


def test_feedback_gives_each_score_and_diagnosis_and_nothing_hidden(course):
    assert HIDDEN_VALUE in str(autograded(course, "hard_coded"))
    page = html.unescape(feedback(course, "hard_coded"))
    assert "Score: 2 / 6.5" in page
    assert "Hidden test, 0 / 3</strong>: the test raises AssertionError." in page
    assert "'pear' is not the right answer." in page
    assert "double(2) should be four" in feedback(course, "rebound")
    for student in ("hard_coded", *TRICKS):
        page = feedback(course, student)
        assert [
            text for text in (HIDDEN_VALUE, KEY, "x + x", "<script", "://") if text in page
        ] == []


def test_results_add_up_each_exercise(course):
    exercises = results(course)["hard_coded"].exercises
    assert [(each.id, each.score, each.max_score, each.diagnosis) for each in exercises] == [
        ("double", 2, 5, "the test raises AssertionError."),
        ("q_fruit", 0, 1.5, "'pear' is not the right answer."),
    ]


def test_no_html_of_a_students_reaches_formgrader(course):
    (output,) = autograded(course, "hard_coded").cells[-1].outputs
    assert output.data == {"text/plain": "plain"}


def test_a_test_that_ends_in_no_score_or_skips_its_check_earns_nothing(tmp_path):
    tests = [f'# %% test="t{n}" points=2\n{code}\n' for n, code in enumerate(ENDINGS)]
    course = ready_course(tmp_path / "course", "\n".join([MASTER, *tests]))
    hand_in(course, "ada", RIGHT)
    ddpgrade(course, "grade", LESSON)
    scores = [exercise.score for exercise in results(course)["ada"].exercises[2:]]
    assert dict(zip(ENDINGS, scores, strict=True)) == ENDINGS


def test_validate_exits_with_the_verdict(course):
    passed = ddpgrade(course, "validate", f"source/{LESSON}/{LESSON}.ipynb")
    assert (passed.exit_code, passed.stdout) == (0, "3 of 3 tests passed.\n")
    failed = ddpgrade(course, "validate", f"notebooks/{LESSON}/{LESSON}.ipynb")
    assert failed.exit_code == 1
    assert "q_fruit_test: not answered yet." in failed.stdout
