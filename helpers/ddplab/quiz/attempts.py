"""How far a student is with one question, and its entry in the lesson's progress file."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ddplab.quiz.model import ATTEMPTS, Answer, Question
from ddplab.quiz.runner import Outcome

SECTION = "questions"


@dataclass(frozen=True)
class State:
    """`answer` is the latest, with the `outcome` of its run. `tried` are those that counted."""

    solved: bool = False
    attempts: int = 0
    tried: tuple[Answer, ...] = ()
    answer: Answer | None = None
    outcome: Outcome | None = None
    demos: tuple[Outcome, ...] = ()

    @property
    def finished(self) -> bool:
        return self.solved or self.attempts >= ATTEMPTS

    def after(self, answer: Answer, right: bool, outcome: Outcome | None) -> "State":
        """Repeating an answer is free, and so is exploring once the solution is open."""
        state = replace(self, answer=answer, outcome=outcome)
        if self.finished or (answer in self.tried and not right):
            return state
        return replace(state, solved=right, attempts=self.attempts + 1, tried=(*self.tried, answer))


def to_json(state: State, question: Question) -> dict[str, Any]:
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


def from_json(entry: Any, question: Question) -> State:
    """Whatever no longer fits the question, or never did, is left out."""
    match entry:
        case {"solved": bool(solved), "attempts": int(attempts)} if attempts >= 0:
            answer = _answer(entry.get("answer"), question)
            tried = (_answer(texts, question) for texts in _items(entry.get("tried")))
            demos = tuple(filter(None, map(_outcome, _items(entry.get("demos")))))
            return State(
                solved=solved,
                attempts=min(attempts, ATTEMPTS),
                tried=tuple(filter(None, tried)),
                answer=answer,
                outcome=_outcome(entry.get("outcome")) if answer else None,
                demos=demos if len(demos) == len(question.demos) else (),
            )
    return State()


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _answer(value: Any, question: Question) -> Answer | None:
    texts = [option.text for option in question.options]
    if len(_items(value)) == len(question.slots) and all(text in texts for text in value):
        return tuple(texts.index(text) for text in value)
    return None


def _outcome(value: Any) -> Outcome | None:
    match value:
        case {"succeeded": bool(succeeded), "output": str(output), "error": str(error)}:
            return Outcome(succeeded, output, error)
    return None
