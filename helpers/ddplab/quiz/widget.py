"""The question in JupyterLab. Python decides and writes the HTML; practice.js handles the input."""

import contextvars
import threading
from html import escape
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.display import display

from ddplab.quiz import feedback, static
from ddplab.quiz.markup import highlighted, phrase, prose
from ddplab.quiz.model import ATTEMPTS, LETTERS, Question
from ddplab.quiz.session import QuizSession

_HERE = Path(__file__).parent
_VIEW = "application/vnd.jupyter.widget-view+json"
# A saved notebook outlives its kernel. JupyterLab then puts "model not found" in the widget's
# place and marks that output with this class; the static copy above it says all that is needed.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(.ddp-q-static) + .jp-OutputArea-child"
    ":has(> .jupyter-widgets) { display: none }</style>"
)


def show(session: QuizSession) -> None:
    """Display the static question, and the widget, which hides it for as long as it lives."""
    widget = PracticeWidget(session)
    copy = static.bundle(session.question)
    copy["text/html"] = (
        f'<div class="ddp-q-copy-{widget.model_id}">{_HIDE_DEAD_WIDGET}{copy["text/html"]}</div>'
    )
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display(copy, {_VIEW: view, "text/plain": ""}, raw=True)


class PracticeWidget(anywidget.AnyWidget):
    # As text: given a path, anywidget would start a thread that watches the file.
    _esm = (_HERE / "practice.js").read_text(encoding="utf-8")
    _css = (_HERE / "practice.css").read_text(encoding="utf-8")

    question = traitlets.Dict().tag(sync=True)
    progress = traitlets.Dict().tag(sync=True)

    def __init__(self, session: QuizSession) -> None:
        super().__init__(progress=_progress(session))
        self.question = _question(session.question) | {"copy": f"ddp-q-copy-{self.model_id}"}
        self._session = session
        self._working = threading.Lock()
        self.on_msg(self._receive)

    def _receive(self, _: object, message: Any, buffers: object) -> None:
        if not self._working.acquire(blocking=False):
            return
        self.progress = self.progress | {"busy": True}
        # In a thread, so that cells can run meanwhile. With this click's context, or else the
        # launch would take the latest cell for its own and show its progress there.
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._act, message), daemon=True).start()

    def _act(self, message: Any) -> None:
        session = self._session
        try:
            session.dismiss_notice()
            if message == {"action": "start over"}:
                session.start_over()
            else:
                session.submit(tuple(message["answer"]))
        except Exception as error:  # nobody would see a thread's traceback
            session.notice = f"That couldn't be run, and no attempt was used. {error}"
        finally:
            self._working.release()
            self.progress = _progress(session)


def _question(question: Question) -> dict[str, Any]:
    mistakes = "".join(f"<li>{phrase(mistake)}</li>" for mistake in question.mistakes)
    as_html = highlighted if question.blanks else phrase
    return {
        "id": question.id,
        "difficulty": question.difficulty,
        "attempts": ATTEMPTS,
        "blanks": len(question.blanks),
        "prompt": prose(question.prompt),
        "code": highlighted(question.code),
        "cluster": question.run.cluster,
        "options": [
            {"letter": letter, "text": option.text, "html": as_html(option.text)}
            for letter, option in zip(LETTERS, question.options, strict=False)
        ],
        "hint": prose(question.hint),
        "mistakes": f"<ul>{mistakes}</ul>",
    }


def _progress(session: QuizSession) -> dict[str, Any]:
    question, state = session.question, session.state
    slots = feedback.slot_feedback(question, state)
    reasons = [_why(slot) for slot in slots if slot.why]  # the marks say the rest
    solution = [
        f'<p class="ddp-q-key">{"<br>".join(map(phrase, feedback.right_answer(question)))}</p>',
        prose(question.solution),
        *map(_run, feedback.demonstrations(question, state)),
    ]
    return {
        "busy": False,
        "notice": session.notice or "",
        "status": feedback.status(state),
        "solved": state.solved,
        "used": state.attempts,
        "answer": list(state.answer or []),
        "marks": [slot.right for slot in slots],
        "verdict": feedback.verdict(question, state),
        "feedback": "".join([*map(_run, feedback.evidence(question, state)), *reasons]),
        "solution": "".join(solution) if state.finished else "",
    }


def _why(slot: feedback.SlotFeedback) -> str:
    return f'<div class="ddp-q-why">{prose(f"**{slot.heading}** {slot.why}")}</div>'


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
