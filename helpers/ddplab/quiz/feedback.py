"""What to tell a student about their answer, before it is laid out as text or as HTML."""

from dataclasses import dataclass

from ddplab.quiz.attempts import AttemptHistory
from ddplab.quiz.model import ATTEMPTS, LETTERS, Experiment, Question
from ddplab.quiz.runner import ExperimentResult


@dataclass(frozen=True)
class SlotFeedback:
    """Whether one slot of an answer is right, and why. `label` and `why` are prose."""

    label: str
    right: bool
    why: str

    @property
    def heading(self) -> str:
        return f"{self.label} is {'right' if self.right else 'wrong'}."


@dataclass(frozen=True)
class ShownRun:
    """A run of a question's code, as it is shown. `code` is empty if it is on the page already."""

    title: str
    code: str
    output: str
    error: str


def status(state: AttemptHistory) -> str:
    if state.solved:
        return f"Solved on attempt {state.attempts} of {ATTEMPTS}"
    left = ATTEMPTS - state.attempts
    return f"{left} of {ATTEMPTS} attempts left" if left else "No attempts left"


def verdict(question: Question, state: AttemptHistory) -> str:
    if state.answer is None:
        return ""
    outcome, experiment = state.outcome, question.experiment(state.answer)
    if question.is_right(state.answer):
        if outcome and not outcome.succeeded:
            return "Right, although on this machine the run didn't go as it should."
        return "Right."
    if outcome is None or experiment is None or experiment.raises or not question.blanks:
        return "Not right."
    if outcome.succeeded:
        return "Not right, although it happened to work here."
    return "Not right: it fails." if outcome.error else "Not right: it runs, with the wrong result."


def slot_feedback(question: Question, state: AttemptHistory) -> list[SlotFeedback]:
    found = []
    for number, (slot, index) in enumerate(zip(question.slots, state.answer or (), strict=False)):
        option = question.options[index]
        label = f"`{option.text}`" if question.blanks else f"Option {LETTERS[index]}"
        if len(question.slots) > 1:
            label += f" in blank {number + 1}"
        found.append(SlotFeedback(label, slot in option.right, option.why.get(slot, "")))
    return found


def evidence(question: Question, state: AttemptHistory) -> list[ShownRun]:
    experiment = question.experiment(state.answer) if state.answer else None
    if experiment and state.outcome:
        return [_shown(question, experiment, state.outcome)]
    return []


def demonstrations(question: Question, state: AttemptHistory) -> list[ShownRun]:
    return [_shown(question, *pair) for pair in zip(question.demos, state.demos, strict=False)]


def right_answer(question: Question) -> list[str]:
    """A line of prose for each slot."""
    if not question.blanks:
        return [f"**{LETTERS[i]}.** {question.options[i].text}" for i in question.key[0]]
    return [
        (f"Blank {number}: " if len(question.blanks) > 1 else "Answer: ")
        + " or ".join(f"`{question.options[index].text}`" for index in right)
        for number, right in enumerate(question.key, start=1)
    ]


def _shown(question: Question, experiment: Experiment, outcome: ExperimentResult) -> ShownRun:
    title = f"Ran on {experiment.cluster}"
    if experiment.caption:
        title = f"{experiment.caption} ({experiment.cluster})"
    on_the_page = question.blanks or experiment.code == question.code
    output = outcome.output if outcome.text else "Nothing was printed, and nothing was raised."
    return ShownRun(title, "" if on_the_page else experiment.code, output, outcome.error)
