"""Practice questions. They are never graded, and importing this loads neither torch nor widgets."""

from ddplab.quiz.api import practice
from ddplab.quiz.load import question_ids
from ddplab.quiz.model import QuestionError

__all__ = ["QuestionError", "practice", "question_ids"]
