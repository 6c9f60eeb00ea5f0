"""A practice question for a page with no kernel: every answer, marked and run in advance.

The marking and the HTML are those of the widget in JupyterLab. static/practice-page.js looks the
reader's answer up in them.
"""

import itertools
import json
from collections.abc import Iterator
from html import escape
from typing import Any

from ddplab.quiz import feedback, static
from ddplab.quiz.attempts import AttemptHistory
from ddplab.quiz.model import ATTEMPTS, Answer, Question
from ddplab.quiz.results import solution_html
from ddplab.quiz.views import answer_view, question_view

from . import SiteError
from .runs import CachedRuns

# Above this many answers, only those with at most one wrong blank are run.
MOST_RUN = 256
# Above this many, even their marks would make the page too large.
MOST_MARKED = 4096
_NOT_RUN = (
    "This combination wasn't run when the site was built, so it is only marked. "
    "JupyterLab runs any combination."
)


def question_html(question: Question, lesson: str, runs: CachedRuns) -> str:
    """The question's element. Its static copy serves the search, and readers without scripts."""
    try:
        data = _data(question, runs)
    except SiteError as error:
        raise SiteError(f"{lesson}, practice question {question.id}: {error}") from error
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return (
        f'<div class="ddp-practice" data-name="{escape(f"{lesson}/{question.id}")}">'
        f'<script type="application/json">{text}</script>{static.question_html(question)}</div>'
    )


def _data(question: Question, runs: CachedRuns) -> dict[str, Any]:
    answers = dict(_answers(question, runs))
    demos = tuple(runs.result(demo, must_succeed=True, advise=True) for demo in question.demos)
    return {
        "question": question_view(question),
        "unanswered": answer_view(question, AttemptHistory()),
        "answers": answers,
        "statuses": [
            [feedback.status(AttemptHistory(solved, used)) for used in range(ATTEMPTS + 1)]
            for solved in (False, True)
        ],
        "solution": solution_html(question, AttemptHistory(solved=True, demos=demos))
        + _when_run(runs) * bool(demos),
    }


def _answers(question: Question, runs: CachedRuns) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each answer that a reader can give, as in "0,2", with its marks and its run."""
    count = len(question.options) ** len(question.slots)
    if count > MOST_MARKED:
        raise SiteError(f"it has {count} answers, and a page holds {MOST_MARKED}. Split it.")
    for answer in itertools.product(range(len(question.options)), repeat=len(question.slots)):
        experiment, outcome, note = question.experiment(answer), None, ""
        if experiment and (count <= MOST_RUN or _wrong_blanks(question, answer) <= 1):
            outcome = runs.result(experiment, must_succeed=question.is_right(answer))
            note = _when_run(runs)
        elif experiment:
            note = _remark(_NOT_RUN)
        view = answer_view(question, AttemptHistory(answer=answer, outcome=outcome))
        yield ",".join(map(str, answer)), view | {"feedback": view["feedback"] + note}


def _wrong_blanks(question: Question, answer: Answer) -> int:
    return sum(index not in right for index, right in zip(answer, question.key, strict=True))


def _when_run(runs: CachedRuns) -> str:
    return _remark(f"This ran on real ranks when the site was built, with torch {runs.torch}.")


def _remark(words: str) -> str:
    return f'<p class="ddp-q-help">{escape(words)}</p>'
