"""A student's attempts at one question, and their entry in the lesson's progress file."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ddplab.quiz.model import ATTEMPTS, Answer, Question
from ddplab.quiz.runner import ExperimentResult

SECTION = "questions"


@dataclass(frozen=True)
class AttemptHistory:
    """The attempts at one question.

    `answer` is the latest, with the `outcome` of its run. `tried` are those that counted.
    """

    solved: bool = False
    attempts: int = 0
    tried: tuple[Answer, ...] = ()
    answer: Answer | None = None
    outcome: ExperimentResult | None = None
    demos: tuple[ExperimentResult, ...] = ()

    @property
    def finished(self) -> bool:
        return self.solved or self.attempts >= ATTEMPTS

    def after(
        self, answer: Answer, right: bool, outcome: ExperimentResult | None
    ) -> "AttemptHistory":
        """The history with one more answer.

        A repeated answer costs no attempt, nor does any once the solution is open.
        """
        state = replace(self, answer=answer, outcome=outcome)
        if self.finished or (answer in self.tried and not right):
            return state
        return replace(state, solved=right, attempts=self.attempts + 1, tried=(*self.tried, answer))


def to_json(state: AttemptHistory, question: Question) -> dict[str, Any]:
    # By text, so that an edition with the options in another order can't change an answer.
    def texts(answer: Answer) -> list[str]:
        return [question.options[index].text for index in answer]

    return {
        "solved": state.solved,
        "attempts": state.attempts,
        "tried": [texts(answer) for answer in state.tried],
        "answer": state.answer and texts(state.answer),
        "outcome": state.outcome and asdict(state.outcome),
        "demos": [asdict(outcome) for outcome in state.demos],
    }


def from_json(entry: Any, question: Question) -> AttemptHistory:
    """The attempts in a progress file's entry, without what no longer fits the question."""
    from ddplab.course.schema import QuestionEntry

    try:
        stored = QuestionEntry.model_validate(entry)
    except ValueError:
        return AttemptHistory()
    answer = _answer(stored.answer or [], question)
    demos = tuple(ExperimentResult(**dict(demo)) for demo in stored.demos or [])
    return AttemptHistory(
        solved=stored.solved,
        attempts=min(stored.attempts, ATTEMPTS),
        tried=tuple(filter(None, (_answer(texts, question) for texts in stored.tried or []))),
        answer=answer,
        outcome=ExperimentResult(**dict(stored.outcome)) if answer and stored.outcome else None,
        demos=demos if len(demos) == len(question.demos) else (),
    )


def _answer(chosen: list[str], question: Question) -> Answer | None:
    texts = [option.text for option in question.options]
    if len(chosen) == len(question.slots) and all(text in texts for text in chosen):
        return tuple(texts.index(text) for text in chosen)
    return None
