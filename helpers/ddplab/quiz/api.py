"""`practice`: what a lesson's cell calls."""

import difflib
import os
import re
from pathlib import Path

from ddplab.analysis.words import counted
from ddplab.display import shell, watched_shell
from ddplab.quiz import static
from ddplab.quiz.load import FILE_NAME, load
from ddplab.quiz.model import LETTERS, Answer, Question, QuestionError
from ddplab.quiz.session import QuizSession


def practice(
    question_id: str,
    *answer: str,
    start_over: bool = False,
    folder: str | os.PathLike[str] = ".",
) -> None:
    """Show a practice question from this lesson, or answer it. It never counts toward a grade.

    Args:
        answer: for answering without the widget: a letter, or an option's text, for each blank.
        start_over: forget the attempts at this question first.
        folder: the lesson's folder, if it isn't the current one.
    """
    question = _find(Path(folder), question_id)
    chosen = _parse(question, answer) if answer else None
    in_kernel = hasattr(shell(), "kernel")
    if "NBGRADER_EXECUTION" in os.environ or (in_kernel and not watched_shell()):
        _show(question, in_kernel)  # nobody is there to practise
        return

    session = QuizSession(question, Path(folder).absolute())
    if start_over:
        session.start_over()
    if chosen is not None:
        session.submit(chosen)
        print(static.feedback_text(session))
    elif in_kernel:
        from ddplab.quiz.widget import show  # anywidget takes a moment to import

        show(session)
    else:
        _show(question, in_kernel)
        print(f"\n{static.feedback_text(session)}")


def _show(question: Question, in_kernel: bool) -> None:
    if in_kernel:
        from IPython.display import display

        display(static.bundle(question), raw=True)
    else:
        print(static.question_text(question))


def _find(folder: Path, question_id: str) -> Question:
    questions = load(folder)
    if isinstance(question_id, str) and question_id in questions:
        return questions[question_id]
    close = difflib.get_close_matches(str(question_id), questions, 1)
    advice = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(questions) or 'none'}."
    raise QuestionError(f"{FILE_NAME} has no question {question_id!r}. {advice}")


def _parse(question: Question, answer: tuple[str, ...]) -> Answer:
    if len(answer) != len(question.slots):
        raise QuestionError(
            f"{question.id} takes {counted(len(question.slots), 'answer')} "
            f"and got {len(answer)}. Write {static.example_call(question)}, a letter for each ?."
        )
    return tuple(_index(question, given) for given in answer)


def _index(question: Question, given: object) -> int:
    letters = list(LETTERS[: len(question.options)])
    texts = [option.text for option in question.options]
    unquoted = [re.sub(r"""^(["'`])(.*)\1$""", r"\2", text) for text in texts]
    word = str(given).strip()
    for names, name in ((letters, word.upper()), (texts, word), (unquoted, word)):
        if name in names:
            return names.index(name)
    raise QuestionError(
        f"{given!r} is not an option of {question.id}. Use a letter from A to {letters[-1]}. "
        "No attempt was used."
    )
