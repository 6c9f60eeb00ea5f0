"""A question without JavaScript: as HTML that needs no style sheet, and as plain text.

Masters store both and nbval compares them, so they depend on the question alone.
"""

from html import escape
from textwrap import indent

from ddplab.quiz import feedback
from ddplab.quiz.markup import phrase, prose
from ddplab.quiz.model import ATTEMPTS, BLANK, LETTERS, Question
from ddplab.quiz.session import QuizSession

_BOX = "border: 1px solid #8888; border-radius: 6px; padding: 12px 16px; max-width: 52em"
_SPACED = '<p style="margin-top: 1em; line-height: 1.7">'


def bundle(question: Question) -> dict[str, str]:
    return {"text/html": question_html(question), "text/plain": question_text(question)}


def example_call(question: Question) -> str:
    return f'practice("{question.id}"' + ', "?"' * len(question.slots) + ")"


def question_html(question: Question) -> str:
    options = [
        f"<b>{letter}.</b> "
        + (f"<code>{escape(option.text)}</code>" if question.blanks else phrase(option.text))
        for letter, option in zip(LETTERS, question.options, strict=False)
    ]
    mistakes = "".join(f"<li>{phrase(mistake)}</li>" for mistake in question.mistakes)
    lines = [
        f'<div class="ddp-q-static tex2jax_ignore mathjax_ignore" style="{_BOX}">',
        f"<p><b>{_heading(question)}</b></p>",
        prose(question.prompt),
        f"<pre><code>{escape(_numbered(question))}</code></pre>" if question.code else "",
        _SPACED + "<br>\n".join(options) + "</p>",
        f"<details><summary>Hint</summary>{prose(question.hint)}</details>",
        f"<details><summary>Common mistakes</summary><ul>{mistakes}</ul></details>",
        f"{_SPACED}{phrase(_how_to_answer(question))}</p>",
        "</div>",
    ]
    return "\n".join(filter(None, lines))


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
