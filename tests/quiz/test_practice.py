"""Practising from Python: attempts, saved state, the static forms, and silence while grading."""

import json
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st

from ddplab.course import progress_file
from ddplab.quiz import QuestionError, markup, practice, static
from ddplab.quiz.attempts import AttemptHistory, from_json, to_json
from ddplab.quiz.load import load
from ddplab.quiz.runner import ExperimentResult
from tests.kernels import kernel_in
from tests.quiz.samples import HOSTILE, write_questions

quickly = settings(derandomize=True, deadline=None, max_examples=100)


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    return load(write_questions(tmp_path_factory.mktemp("lesson")))


@pytest.fixture
def ask(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_questions(tmp_path))

    def ask(*arguments, **options):
        practice(*arguments, **options)
        return capsys.readouterr().out

    return ask


def entry(id):
    found = progress_file.read(".").sections["questions"].get(id)
    return found and (found["solved"], found["attempts"])


def test_an_answer_runs_and_shows_its_evidence_before_the_reason(ask):
    wrong = ask("total", "7", "b")
    assert wrong.startswith("Not right: it runs, with the wrong result. 2 of 3 attempts left.")
    assert wrong.index("[rank 1] value 14") < wrong.index("That is not the rank.")
    assert "`all_reduce` in blank 2 is right." in wrong and "worked words" not in wrong

    failed = ask("total", "A", "A")
    assert "has no attribute 'rank'" in failed and "dist.rank(value)" in failed

    right = ask("total", "rank", "all_reduce")
    assert right.startswith("Right. Solved on attempt 3 of 3.") and "The worked words." in right
    assert entry("total") == (True, 3)


def test_three_different_misses_open_the_solution_until_one_starts_over(ask):
    for letter in "aaab":
        assert "The fourth." not in ask("pick", letter)
    assert entry("pick") == (False, 2)
    assert "The fourth." in ask("pick", "c")
    assert ask("pick", "d").startswith("Right. No attempts left.")
    assert entry("pick") == (False, 3)

    assert "3 of 3 attempts left" in ask("pick", start_over=True)
    assert entry("pick") is None
    ask("pick", "d")
    ask("pick", "a")
    assert entry("pick") == (True, 1)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["totl"], "Did you mean 'total'"),
        ([3], "It has total, pick"),
        (["total", "a"], "takes 2 answers and got 1"),
        (["pick", "e"], "a letter from A to D"),
        (["pick", None], "None is not an option"),
    ],
)
def test_a_bad_call_costs_no_attempt(ask, arguments, complaint):
    with pytest.raises(QuestionError, match=complaint):
        ask(*arguments)
    assert progress_file.read(".").sections == {}


def test_a_damaged_file_is_set_aside_with_a_message(ask, tmp_path):
    (tmp_path / progress_file.FILE_NAME).write_text("{")
    assert "was damaged" in ask("pick", "a")
    assert "was damaged" not in ask("pick", "b")
    assert entry("pick") == (False, 2)
    assert [file.read_text() for file in tmp_path.glob("*damaged*")] == ["{"]


def test_attempts_count_where_they_cannot_be_saved(ask, tmp_path):
    (tmp_path / progress_file.FILE_NAME).write_text('{"version": 99}')
    ask("pick", "a")
    shown = ask("pick", "b")
    assert "isn't saved" in shown and "1 of 3 attempts left" in shown


@quickly
@given(st.lists(st.integers(0, 3), max_size=8))
def test_any_history_is_counted_and_survives_reordered_options(questions, picks):
    question, state = questions["pick"], AttemptHistory()
    for pick in picks:
        state = state.after((pick,), pick == 3, ExperimentResult(False, "out", "err"))
    counted = list(dict.fromkeys(picks))[:3]
    assert state.solved == (3 in counted)
    assert state.attempts == (counted.index(3) + 1 if state.solved else len(counted))

    stored = json.loads(json.dumps(to_json(state, question)))
    assert from_json(stored, question) == state
    reordered = from_json(stored, replace(question, options=question.options[::-1]))
    assert reordered.tried == tuple((3 - pick,) for (pick,) in state.tried)


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["First", "Gone"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("output"), inner),
    max_leaves=4,
)


@quickly
@given(
    st.integers(), st.dictionaries(st.sampled_from(["answer", "tried", "outcome", "demos"]), JUNK)
)
def test_an_edited_entry_gives_a_usable_state(questions, attempts, rest):
    state = from_json({"solved": False, "attempts": attempts, **rest}, questions["pick"])
    assert 0 <= state.attempts <= 3
    assert {state.answer, *state.tried} <= {None, (0,)}


def test_the_static_forms_hold_the_whole_question_and_no_answer(questions):
    forms = static.bundle(questions["total"])
    for text in (forms["text/plain"], BeautifulSoup(forms["text/html"], "html.parser").text):
        parts = ["easy", "Add up the ranks.", "dist.___2___(value)", "B. all_reduce", "Guessing."]
        parts += ["Everyone needs it.", 'practice("total", "?", "?")']
        assert [part for part in parts if part not in text] == []
        assert "worked words" not in text and "That is no" not in text

    page = BeautifulSoup(static.question_html(questions["hostile"]), "html.parser")
    assert not page.select("img, script, a")
    assert page.text.count(HOSTILE) == 5


@quickly
@given(st.lists(st.sampled_from([*"<>&\"'`*#\n x\\", "<b>", "![a](b)", "```", "f'{"])).map("".join))
def test_no_text_becomes_markup(text):
    code = BeautifulSoup(f"<pre>x{markup.highlighted(text)}</pre>", "html.parser")
    assert code.text == f"x{text}"
    assert {tag.name for tag in code.find_all()} <= {"pre", "span"}
    tags = BeautifulSoup(markup.prose(text), "html.parser").find_all()
    assert {tag.name for tag in tags} <= {"p", "code", "pre", "em", "strong", "ul", "li", "br"}


def test_a_batch_runner_gets_the_static_question_and_nothing_happens(questions, tmp_path):
    write_questions(tmp_path)
    progress = tmp_path / progress_file.FILE_NAME
    progress.write_text("{")  # reading it would set it aside
    with kernel_in(tmp_path) as kernel:
        kernel.run("from ddplab.quiz import practice; import os, psutil")
        replies = [kernel.run('practice("total")'), kernel.run('practice("total", "a", "b")')]
        kernel.run('os.environ["NBGRADER_EXECUTION"] = "validate"')
        replies += [kernel.run('practice("total", "a", "b", start_over=True)', watched=True)]
        children = kernel.run("print(psutil.Process().children())").text

    for reply in replies:
        shown = reply.of("display_data", "execute_result", "stream", "error", "comm_open")
        assert [content.get("data") for content in shown] == [static.bundle(questions["total"])]
    assert children == "[]\n"
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        progress_file.FILE_NAME,
        "questions.toml",
    ]
    assert progress.read_text() == "{"
