"""The question in JupyterLab. Python decides and writes the HTML; practice.js handles the input."""

import contextvars
import json
import threading
from html import escape
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.display import display, update_display

from ddplab.course import progress_file
from ddplab.quiz import static
from ddplab.quiz.attempts import AttemptHistory, to_json
from ddplab.quiz.model import ATTEMPTS
from ddplab.quiz.session import QuizSession
from ddplab.quiz.views import progress_view, question_view

_HERE = Path(__file__).parent
_SAVED_SCRIPT = (_HERE / "saved.js").read_text(encoding="utf-8")
_VIEW = "application/vnd.jupyter.widget-view+json"
# A saved notebook outlives its kernel. JupyterLab then puts "model not found" in the widget's
# place and marks that output with this class; the static copy above it says all that is needed.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(.ddp-q-static) + .jp-OutputArea-child"
    ":has(> .jupyter-widgets) { display: none }</style>"
)

_latest: dict[str, threading.Thread] = {}  # by question: the thread that has its latest answer


def show(session: QuizSession) -> None:
    """Display a static copy, and the widget, which hides the copy for as long as it lives."""
    if answering := _latest.get(session.question.id):
        answering.join()
        session.reload()
    widget = PracticeWidget(session)
    display(_saved_copy(session, widget.copy), raw=True, display_id=widget.copy)
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display({_VIEW: view, "text/plain": ""}, raw=True)


def _saved_copy(session: QuizSession, name: str) -> dict[str, str]:
    """What a reopened notebook shows: the question, and how far the student has got with it."""
    question, state = session.question, session.state
    statuses = [
        [static.status_line(AttemptHistory(solved, used)) for used in range(ATTEMPTS + 1)]
        for solved in (False, True)
    ]
    shown = [state.solved, state.attempts, to_json(state, question)["answer"] or []]
    data = escape(json.dumps({"shown": shown, "statuses": statuses}))
    html = (
        f'<div class="{name}">{_HIDE_DEAD_WIDGET}'
        f'<ddplab-saved data-id="{question.id}" data-state="{data}">'
        f'<a hidden href="{progress_file.FILE_NAME}"></a>{static.question_html(question, state)}'
        f"</ddplab-saved><script>{_SAVED_SCRIPT}</script></div>"
    )
    text = f"{static.question_text(question)}\n\n{static.feedback_text(session)}"
    return {"text/html": html, "text/plain": text}


class PracticeWidget(anywidget.AnyWidget):
    # As text: given a path, anywidget would start a thread that watches the file.
    _esm = (_HERE / "practice.js").read_text(encoding="utf-8")
    _css = (_HERE / "practice.css").read_text(encoding="utf-8")

    question = traitlets.Dict().tag(sync=True)
    progress = traitlets.Dict().tag(sync=True)

    def __init__(self, session: QuizSession) -> None:
        super().__init__(progress=_session_view(session))
        self.copy = f"ddp-q-copy-{self.model_id}"  # the static copy's class and display id
        self.question = question_view(session.question) | {"copy": self.copy}
        self._session = session
        self.on_msg(self._receive)

    def _receive(self, _: object, message: Any, buffers: object) -> None:
        self.progress = self.progress | {"busy": True}
        # In a thread, so that cells can run meanwhile. With this click's context, or else the
        # launch would take the latest cell for its own and show its progress there.
        context = contextvars.copy_context()
        question = self._session.question.id
        arguments = (self._act, message, _latest.get(question))
        _latest[question] = threading.Thread(target=context.run, args=arguments, daemon=True)
        _latest[question].start()

    def _act(self, message: Any, earlier: threading.Thread | None) -> None:
        session = self._session
        if earlier:  # answers that were given while a cell ran arrive together
            earlier.join()
            self.progress = self.progress | {"busy": True}
        try:
            session.dismiss_notice()
            if message == {"action": "start over"}:
                session.start_over()
            elif message == {"action": "undo"}:
                session.undo_start_over()
            else:
                session.submit(tuple(message["answer"]))
        except Exception as error:  # nobody would see a thread's traceback
            session.notice = f"That couldn't be run, and no attempt was used. {error}"
        finally:
            update_display(_saved_copy(session, self.copy), raw=True, display_id=self.copy)
            self.progress = _session_view(session)


def _session_view(session: QuizSession) -> dict[str, Any]:
    return progress_view(session.question, session.state) | {
        "busy": False,
        "notice": session.notice or "",
        "undo": session.forgotten is not None,
    }
