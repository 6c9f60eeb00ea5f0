"""Answering a practice question, from the widget or from Python."""

from dataclasses import replace
from pathlib import Path

from ddplab.course import progress_file
from ddplab.quiz import runner
from ddplab.quiz.attempts import SECTION, AttemptHistory, from_json, to_json
from ddplab.quiz.model import Answer, Question

# Where the file can't be written, attempts still count for as long as the kernel lives.
_unsaved: dict[tuple[Path, str], AttemptHistory] = {}


class QuizSession:
    """One student at one question. It runs each answer, counts the attempt and saves it."""

    def __init__(self, question: Question, folder: Path) -> None:
        self.question = question
        self.notice: str | None = None
        self.forgotten: AttemptHistory | None = None  # by starting over, until the next answer
        self._folder = folder
        self.state = self._read()

    def submit(self, answer: Answer) -> None:
        """Run an answer and count it. The key decides if it is right; the run is evidence."""
        experiment = self.question.experiment(answer)
        outcome = runner.run(experiment) if experiment else None
        # Read again: the same question may be open in another cell or another kernel.
        state = self._read().after(answer, self.question.is_right(answer), outcome)
        if state.finished and not state.demos:
            demos = (runner.run(demo, advise=True) for demo in self.question.demos)
            state = replace(state, demos=tuple(demos))
        self._write(state)
        self.forgotten = None

    def start_over(self) -> None:
        if (state := self._read()) != AttemptHistory():
            self.forgotten = state
        self._write(AttemptHistory())

    def undo_start_over(self) -> None:
        if self.forgotten:
            self._write(self.forgotten)
            self.forgotten = None

    def reload(self) -> None:
        self.state = self._read()

    def dismiss_notice(self) -> None:
        self.notice = None

    def _read(self) -> AttemptHistory:
        found = progress_file.read(self._folder)
        self.notice = found.notice or self.notice
        entry = found.sections.get(SECTION, {}).get(self.question.id)
        return _unsaved.get((self._folder, self.question.id), from_json(entry, self.question))

    def _write(self, state: AttemptHistory) -> None:
        entry = None if state == AttemptHistory() else to_json(state, self.question)
        notice = progress_file.write(self._folder, SECTION, self.question.id, entry)
        self.state, self.notice = state, notice or self.notice
        _unsaved.pop((self._folder, self.question.id), None)
        if notice and self._read() != state:
            _unsaved[self._folder, self.question.id] = state
            self.notice = notice
