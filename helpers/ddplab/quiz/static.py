"""A question without JavaScript: as HTML that needs no style sheet, and as plain text.

Masters store both and nbval compares them, so there they depend on the question alone.
"""

from html import escape
from textwrap import indent

from ddplab.display.markup import NO_MATH, Tone, card, folded
from ddplab.quiz import feedback
from ddplab.quiz.attempts import AttemptHistory
from ddplab.quiz.markup import phrase, prose
from ddplab.quiz.model import ATTEMPTS, BLANK, LETTERS, Question
from ddplab.quiz.results import feedback_html, solution_html
from ddplab.quiz.session import QuizSession

_BOX = "border: 1px solid #8888; border-radius: 6px; padding: 12px 16px; max-width: 52em"
_RUN_AGAIN = "This is the question as you left it. Run its cell to answer here."
_SPACED = '<p style="margin-top: 1em; line-height: 1.7">'


def bundle(question: Question) -> dict[str, str]:
    return {"text/html": question_html(question), "text/plain": question_text(question)}


def example_call(question: Question) -> str:
    return f'practice("{question.id}"' + ', "?"' * len(question.slots) + ")"


def question_html(question: Question, state: AttemptHistory | None = None) -> str:
    """With a `state`, it shows the student's answer and what became of it."""
    options = [
        f"<b>{letter}.</b> "
        + (f"<code>{escape(option.text)}</code>" if question.blanks else phrase(option.text))
        for letter, option in zip(LETTERS, question.options, strict=False)
    ]
    mistakes = "".join(f"<li>{phrase(mistake)}</li>" for mistake in question.mistakes)
    heading = f"<b>{_heading(question)}</b>"
    if state:
        status = f'<b class="ddp-q-saved-status">{status_line(state)}</b>'
        heading = f"<b>Practice</b> · {question.difficulty} · not graded · {status}"
    lines = [
        f'<div class="ddp-q-static {NO_MATH}" style="{_BOX}">',
        f"<p>{heading}</p>",
        prose(question.prompt),
        f"<pre><code>{_code_html(question, state)}</code></pre>" if question.code else "",
        _SPACED + "<br>\n".join(options) + "</p>",
        f'<div class="ddp-q-saved-result">{_result_html(question, state)}</div>' if state else "",
        f"<details><summary>Hint</summary>{prose(question.hint)}</details>",
        f"<details><summary>Common mistakes</summary><ul>{mistakes}</ul></details>",
        f"{_SPACED}{_RUN_AGAIN if state else phrase(_how_to_answer(question))}</p>",
        "</div>",
    ]
    return "\n".join(filter(None, lines))


def status_line(state: AttemptHistory) -> str:
    return "✓ " * state.solved + feedback.status(state)


def _code_html(question: Question, state: AttemptHistory | None) -> str:
    if state is None or not question.blanks:
        return escape(_numbered(question))
    texts = (question.options[index].text for index in state.answer or ())
    blank = '<b class="ddp-q-saved-blank" style="border-bottom: 2px solid #888">{}</b>'
    return BLANK.sub(lambda _: blank.format(escape(next(texts, "______"))), escape(question.code))


def _result_html(question: Question, state: AttemptHistory) -> str:
    if state.answer is None:
        return ""
    chosen = "" if question.blanks else f"You chose {LETTERS[state.answer[0]]}. "
    parts = {
        "What happened": feedback_html(question, state),
        "Worked solution": solution_html(question, state),
    }
    folds = "".join(folded(label, html) for label, html in parts.items() if html)
    tone: Tone = "pass" if question.is_right(state.answer) else "fail"
    return card(tone, f"<b>{chosen}{feedback.verdict(question, state)}</b>{folds}")


def question_text(question: Question) -> str:
    options = zip(LETTERS, question.options, strict=False)
    parts = [
        _heading(question),
        question.prompt,
        indent(_numbered(question), "    "),
        "\n".join(f"  {letter}. {option.text}" for letter, option in options),
        f"Hint: {question.hint}",
        "\n".join(["Common mistakes:", *(f"  - {mistake}" for mistake in question.mistakes)]),
        _how_to_answer(question),
    ]
    return "\n\n".join(filter(None, parts))


def feedback_text(session: QuizSession) -> str:
    question, state = session.question, session.state
    parts = [session.notice, f"{feedback.verdict(question, state)} {feedback.status(state)}."]
    parts += map(_run_text, feedback.evidence(question, state))
    slots = feedback.slot_feedback(question, state)
    parts += [f"{slot.heading} {slot.why}" for slot in slots if slot.why or slots[1:]]
    if state.finished:
        parts += ["\n".join(["Worked solution", *feedback.right_answer(question)])]
        parts += [question.solution, *map(_run_text, feedback.demonstrations(question, state))]
        parts += [f'To start over: practice("{question.id}", start_over=True)']
    return "\n\n".join(part.strip() for part in parts if part and part.strip())


def _heading(question: Question) -> str:
    return f"Practice · {question.difficulty} · {ATTEMPTS} attempts · not graded"


def _how_to_answer(question: Question) -> str:
    letters = "a letter for each ?" if len(question.slots) > 1 else "a letter for the ?"
    return (
        "Run this cell in JupyterLab to answer here, or answer from Python with "
        f"`{example_call(question)}` and {letters}."
    )


def _numbered(question: Question) -> str:
    if len(question.blanks) == 1:
        return BLANK.sub("______", question.code)
    return BLANK.sub(lambda blank: f"___{question.blanks.index(blank[1]) + 1}___", question.code)


def _run_text(shown: feedback.ShownRun) -> str:
    blocks = [indent(shown.code, "  > "), indent(shown.output, "  "), indent(shown.error, "  ")]
    return "\n".join([f"{shown.title}:", *filter(None, blocks)])
