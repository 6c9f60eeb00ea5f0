import ast
import re
import subprocess
import sys
import textwrap

import pytest

from ddpgrade.checking.registry import built_in
from tests.masters.lessons import LESSONS, REPOSITORY
from tools.mutation import running
from tools.mutation.cache import Cache
from tools.mutation.equivalents import ListError, equivalents_in
from tools.mutation.operators import Mutant, mutants_of
from tools.mutation.running import Outcome, outcome_of
from tools.mutation.solutions import CheckCall, Solution, solutions_in


def cell(code, head="def f():"):
    region = f"### BEGIN SOLUTION\n{code}\n### END SOLUTION"
    return f"{head}\n{textwrap.indent(region, '    ')}"


def bodies(code):
    trees = (ast.parse(mutant.source) for mutant in mutants_of(cell(code)))
    return [ast.unparse(tree.body[0].body) for tree in trees]


def solutions(lesson):
    return solutions_in(REPOSITORY / "source" / lesson / f"{lesson}.ipynb")


@pytest.mark.parametrize(
    ("code", "changed"),
    [
        ("return a + b", ["return a - b"]),
        ("a /= b", ["a *= b"]),
        ("return a < b == c", ["return a <= b == c", "return a < b != c"]),
        ("return a and not b", ["return a or not b", "return a and b"]),
        ("g(0, True)", ["g(1, True)", "g(0, False)"]),
        ("return a[b::c]", ["return a[::c]", "return a[b:]"]),
        ("g(dtype=torch.float64)", ["g()", "g(dtype=torch.float32)"]),
        ("a.to(b.dtype).double()", ["a.to(b.dtype).float()", "a.to(torch.float32).double()"]),
        ("return dist.ReduceOp.MAX", ["return dist.ReduceOp.MIN"]),
        (
            "dist.all_reduce(t)",
            [
                "dist.reduce(t, dst=0)",
                "dist.broadcast(t, src=0)",
                "dist.all_reduce(t, op=dist.ReduceOp.MAX)",
            ],
        ),
    ],
)
def test_a_line_is_dropped_and_each_of_its_parts_changed(code, changed):
    assert bodies(code) == ["pass", *changed]


def test_dropping_a_with_or_an_if_keeps_its_body():
    assert bodies("with a:\n    if b:\n        c()") == [
        "if b:\n    c()",
        "with a:\n    c()",
        "with a:\n    if b:\n        pass",
    ]


def test_code_outside_the_markers_is_left_alone():
    (mutant,) = mutants_of(cell("g()", head="def f(a=1):\n    b = a + 2") + "\n    return b - 1")
    assert mutant.source == "def f(a=1):\n    b = a + 2\n    pass\n    return b - 1"


def test_names_are_unique_and_outlive_other_edits():
    code = "g()\nh(1)\ng()"
    names = [mutant.name for mutant in mutants_of(cell(code))]
    assert names == ["f: drop `g()`", "f: drop `h(1)`", "f: `h(1)` -> `h(0)`", "f: drop `g()` #2"]
    assert [mutant.name for mutant in mutants_of(cell(f"\n# Why.\nk()\n{code}"))][1:] == names


@pytest.mark.parametrize(
    ("text", "complaint"),
    [('"gone" = "why"', "don't have: gone"), ('"here" = ""', "no reason"), ("here", "line 1")],
)
def test_a_stale_or_faulty_list_is_refused(tmp_path, text, complaint):
    (file := tmp_path / "list.toml").write_text(text + "\n")
    with pytest.raises(ListError, match=complaint):
        equivalents_in(file, {"here"})


@pytest.mark.lessons
@pytest.mark.parametrize("lesson", LESSONS)
def test_every_exercise_has_mutants_and_no_listed_one_is_gone(lesson):
    names = []
    for solution in solutions(lesson):
        mutants = mutants_of(solution.source)
        assert mutants
        names += [mutant.name for mutant in mutants]
    assert len(names) == len(set(names))
    tested = {test.exercise for solution in solutions(lesson) for test in solution.tests}
    assert tested >= {exercise.id for exercise in built_in(lesson)}
    equivalents_in(REPOSITORY / "answers" / f"{lesson}.equivalent.toml", names)


def test_a_solution_gets_the_earlier_answers_that_it_calls_and_no_demonstration():
    (sampler,) = (each for each in solutions("03_samplers") if each.id == "ShardSampler")
    code = [
        n for n in ast.parse(sampler.setup).body if not isinstance(n, ast.Import | ast.ImportFrom)
    ]
    assert [node.name for node in code] == ["deal_indices", "even_out", "epoch_order"]
    assert [sorted(test.options) for test in sampler.tests] == [[], ["seed", "world_sizes"]]


def test_a_change_of_the_checks_outdates_outcomes(tmp_path):
    (checks := tmp_path / "checks.py").write_text("before")
    solution = Solution("f", "", "", ())
    outcomes = {
        Mutant(state, state): Outcome(state) for state in ("failed", "survived", "undecided")
    }

    def kept(old_failures):
        cache = Cache(tmp_path, [checks])
        return [m.name for m in outcomes if cache.get(solution, m, old_failures=old_failures)]

    for mutant, outcome in outcomes.items():
        Cache(tmp_path, [checks]).put(solution, mutant, outcome)
    assert kept(old_failures=False) == ["failed", "survived"]
    checks.write_text("after")
    assert kept(old_failures=False) == []
    assert kept(old_failures=True) == ["failed"]


DEAL = "def deal(indices, rank, ranks):\n    return indices[rank::ranks]"
ENDLESS = "def deal(indices, rank, ranks):\n    while True:\n        pass"
DEAL_TESTS = (
    CheckCall("deal_indices", "deal", {}),
    CheckCall("deal_indices", "deal", {"seed": 1, "world_sizes": (9,)}),
)


@pytest.mark.slow
def test_a_mutant_may_fail_the_hidden_test_alone():
    solution = Solution("deal", DEAL, "", DEAL_TESTS)
    assert outcome_of(solution, DEAL) == Outcome("survived")
    outcome = outcome_of(solution, DEAL.replace("::ranks", "::min(ranks, 8)"))
    assert (outcome.state, outcome.hidden) == ("failed", True)


@pytest.mark.slow
def test_a_timeout_fails_a_mutant_only_if_the_solution_is_in_time(monkeypatch):
    assert outcome_of(Solution("deal", DEAL, "", DEAL_TESTS), ENDLESS).state == "failed"
    monkeypatch.setattr(running, "_LIMITS", (0.3,))
    assert outcome_of(Solution("deal", ENDLESS, "", DEAL_TESTS), ENDLESS).state == "undecided"


@pytest.mark.slow
def test_no_mutant_of_a_sample_survives_and_a_run_resumes(tmp_path):
    def run(*options):
        tool = [sys.executable, REPOSITORY / "tools" / "mutants.py", "--cache", tmp_path]
        command = [*tool, "01", "02", "03", "--sample", "5", *options]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout

    assert run("--seconds", "0")[0] == 3
    code, output = run()
    assert code == 0, output
    assert re.search(r"In all: 15 mutants, \d+ failed, \d+ equivalent\n", output)
    assert run("--seconds", "0") == (0, output)
