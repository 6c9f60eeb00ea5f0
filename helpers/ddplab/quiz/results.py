"""What became of an answer, as HTML for the widget and for the copy that a notebook saves."""

from html import escape

from ddplab.quiz import feedback
from ddplab.quiz.attempts import AttemptHistory
from ddplab.quiz.markup import highlighted, phrase, prose
from ddplab.quiz.model import Question


def feedback_html(question: Question, state: AttemptHistory) -> str:
    """The run of the latest answer, and the reasons. The marks on the slots say the rest."""
    reasons = [
        f'<div class="ddp-q-why">{prose(f"**{slot.heading}** {slot.why}")}</div>'
        for slot in feedback.slot_feedback(question, state)
        if slot.why
    ]
    return "".join([*map(_run, feedback.evidence(question, state)), *reasons])


def solution_html(question: Question, state: AttemptHistory) -> str:
    """The worked solution, once the question is solved or its attempts are used."""
    if not state.finished:
        return ""
    key = f'<p class="ddp-q-key">{"<br>".join(map(phrase, feedback.right_answer(question)))}</p>'
    demos = map(_run, feedback.demonstrations(question, state))
    return "".join([key, prose(question.solution), *demos])


def _run(shown: feedback.ShownRun) -> str:
    blocks = {
        "source": highlighted(shown.code),
        "output": escape(shown.output),
        "error": escape(shown.error),
    }
    body = "".join(
        f'<pre class="ddp-q-{kind}">{html}</pre>' for kind, html in blocks.items() if html
    )
    return (
        f'<figure class="ddp-q-run"><figcaption>{phrase(shown.title)}</figcaption>{body}</figure>'
    )
