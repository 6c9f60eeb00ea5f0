"""Every lesson's questions, run on real ranks: no key may disagree with PyTorch."""

import ast
import itertools
import math

import pytest

from ddplab.quiz import QuestionError, runner
from ddplab.quiz.load import FILE_NAME, load
from tests.masters.lessons import LESSONS, REPOSITORY, code_cells, master

SOURCE = REPOSITORY / "source"
FEW = 16


def questions_of(lesson):
    return load(SOURCE / lesson) if (SOURCE / lesson / FILE_NAME).exists() else {}


def every_question():
    for lesson in sorted(path.parent.name for path in SOURCE.glob(f"*/{FILE_NAME}")):
        marks = [] if lesson == LESSONS[0] else [pytest.mark.lessons]
        try:
            for question in questions_of(lesson).values():
                yield pytest.param(question, id=f"{lesson}-{question.id}", marks=marks)
        except QuestionError as error:  # fails as a test, and lets the other lessons run
            yield pytest.param(error, id=lesson)


def answers_to_try(question):
    """Each answer, with the words that its run must show."""
    indices = range(len(question.options))
    few = math.prod(len(indices) for _ in question.slots) <= FEW
    combinations = [indices] * len(question.slots) if few else question.key
    answers = {answer: [] for answer in itertools.product(*combinations)}
    for position, slot in enumerate(question.slots):
        for index, option in enumerate(question.options):
            answer = [right[0] for right in question.key]
            answer[position] = index
            answers.setdefault(tuple(answer), []).append(option.shows.get(slot, ""))
    return answers


def disagreements(question):
    for answer, words in answers_to_try(question).items():
        if not (experiment := question.experiment(answer)):
            continue
        outcome = runner.run(experiment)
        texts = [question.options[index].text for index in answer]
        print(f"\n{question.id} {texts}\n{outcome.text}")
        if outcome.succeeded != question.is_right(answer):
            yield f"{texts} {'works' if outcome.succeeded else 'fails'}, against the key"
        if not outcome.succeeded and not outcome.text:
            yield f"{texts} is wrong and shows no evidence"
        yield from (f"{texts} doesn't show {w!r}" for w in words if w not in outcome.text)

    outcomes = [runner.run(demo, advise=True) for demo in question.demos]
    shown = "\n".join(outcome.text for outcome in outcomes)
    print(shown)
    if not all(outcome.succeeded for outcome in outcomes):
        yield "a demo fails; if it should, give it `raises`"
    for option in question.options:
        if option.claims and (option.claims in shown) != bool(option.right):
            yield f"the demos and the key disagree on {option.claims!r}"


@pytest.mark.parametrize("question", list(every_question()))
def test_the_key_agrees_with_pytorch(question):
    if isinstance(question, QuestionError):
        raise question
    assert list(disagreements(question)) == []


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_master_shows_each_question_once(lesson):
    cells = [cell for cell in code_cells(master(lesson)) if "\npractice(" in cell.source]
    shown = [ast.literal_eval(cell.source.rpartition("practice")[2]) for cell in cells]

    assert sorted(shown) == sorted(questions_of(lesson))
    assert len(shown) >= 4, "a lesson has at least four practice questions"
    assert sum(cell.source.count("practice(") for cell in code_cells(master(lesson))) == len(shown)
    for cell in cells:
        # A stored view of a widget would open as an error, since its kernel is long gone.
        assert [set(output.data) for output in cell.outputs] == [{"text/html", "text/plain"}]


def test_a_wrong_answers_evidence_does_not_advise_the_right_one():
    question = questions_of(LESSONS[0])["backend"]
    wrong = [(index,) for index, option in enumerate(question.options) if not option.right]
    shown = [runner.run(question.experiment(answer)).text for answer in wrong]
    assert len(shown) == 3 and all("raised" in text and "gloo" not in text for text in shown)


def test_a_wrong_key_is_caught(tmp_path):
    page = (REPOSITORY / "docs" / "practice-questions.md").read_text(encoding="utf-8")
    blank, _, choice = (block.partition("```")[0] for block in page.split("```toml\n")[1:])

    def complaints(text):
        (tmp_path / FILE_NAME).write_text(text, encoding="utf-8")
        return [found for question in load(tmp_path).values() for found in disagreements(question)]

    assert complaints(blank + choice) == []
    wrong = blank.replace("== 30", "== 60").replace("value: 60", "value: 61")
    assert complaints(wrong + choice.replace("torch.ones(1))", "torch.ones(1)) or 0")) == [
        "['SUM'] works, against the key",
        "['SUM'] doesn't show 'value: 61'",
        "['MAX'] fails, against the key",
        "the demos and the key disagree on 'returned None'",
    ]
