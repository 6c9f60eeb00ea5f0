"""A question and a student's progress with it, as the data that practice.js draws."""

from typing import Any

from ddplab.quiz import feedback
from ddplab.quiz.attempts import AttemptHistory
from ddplab.quiz.markup import highlighted, phrase, prose
from ddplab.quiz.model import ATTEMPTS, LETTERS, Question
from ddplab.quiz.results import feedback_html, solution_html


def question_view(question: Question) -> dict[str, Any]:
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


def answer_view(question: Question, state: AttemptHistory) -> dict[str, Any]:
    """The latest answer and what became of it, which the earlier attempts don't affect."""
    return {
        "answer": list(state.answer or []),
        "marks": [slot.right for slot in feedback.slot_feedback(question, state)],
        "verdict": feedback.verdict(question, state),
        "feedback": feedback_html(question, state),
    }


def progress_view(question: Question, state: AttemptHistory) -> dict[str, Any]:
    return answer_view(question, state) | {
        "status": feedback.status(state),
        "solved": state.solved,
        "used": state.attempts,
        "solution": solution_html(question, state),
    }
