import pytest

from ddpgrade.classroom.autograde.check_calls import split
from ddpgrade.classroom.autograde.scoring import CheckOutcome, score_test
from tests.masters.lessons import LESSONS, code_cells, grade_id, master, points


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_kernel_gets_no_seed_size_or_key_of_the_courses(lesson):
    notebook = master(lesson)
    tests = [split(c.source) for c in code_cells(notebook) if grade_id(c) in points(notebook)]
    assert len(tests) > 10
    for test in tests:
        assert test.calls and not any(call.left or not call.id for call in test.calls)
        assert "=" not in test.kernel_code and "#" not in test.kernel_code


@pytest.mark.parametrize(
    ("test", "options", "kernel_code"),
    [
        ("ddpgrade.check('a', f, seed=6 * 7)", {"seed": 42}, "__hand_in__(0, 'check', 'a', f)"),
        ("check(exercise_id='a', answer=f)", {}, "__hand_in__(0, 'check', 'a', answer=f)"),
        ("check('a', f, seed=n)", {}, "__hand_in__(0, 'check', 'a', f, seed=n)"),
        (
            "%env A=1\ncheck_answer('a', x, among=int, key=-3)  # three",
            {"among": int, "key": -3},
            "get_ipython().run_line_magic('env', 'A=1')\n__hand_in__(0, 'check_answer', 'a', x)",
        ),
        (
            "check('a', f, seed=__import__('os').getpid())",
            {},
            "__hand_in__(0, 'check', 'a', f, seed=__import__('os').getpid())",
        ),
    ],
)
def test_what_is_written_out_stays_with_the_judge(test, options, kernel_code):
    (call,) = split(test).calls
    assert (call.id, call.options, split(test).kernel_code) == ("a", options, kernel_code)


def test_an_instructors_own_function_of_that_name_is_plain_code():
    test = "def check(x):\n    assert x\ncheck(1)"
    assert (split(test).calls, split(test).kernel_code) == ((), test)


def test_the_kernel_supplies_only_what_the_test_leaves_to_it():
    asked = []

    def check(*arguments):
        asked.append(arguments)
        return CheckOutcome("passed", "")

    options = '{"seed": 1, "world_sizes": [1], "timeout": 9}'
    reply = {"status": "ok", "handed_in": [dict(call=0, id="easy", options=options, file="f")]}
    scored = score_test("check('a', f, seed=5, timeout=limit)", 2, "", reply, check)
    assert (scored.verdict.score, asked) == (2, [("a", "f", {"seed": 5, "timeout": 9})])


@pytest.mark.parametrize("handed_in", [None, [], 1, [{}], [dict(call=1, id="a", options="{}")]])
def test_a_reply_that_hands_nothing_in_earns_nothing(handed_in):
    reply = {"status": "ok", "value": True, "handed_in": handed_in}
    assert score_test("check('a', f)", 2, "", reply, None).verdict.score == 0
