"""A practice question, as plain data. Multiple choice is a question with one slot and no blank."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from string import ascii_uppercase

from ddplab.analysis.words import counted

ATTEMPTS = 3
LETTERS = ascii_uppercase
CHOICE = "choice"  # the one slot of a multiple-choice question
# A blank is a valid Python name, so code with blanks can be compiled and highlighted as it is.
BLANK = re.compile(r"\b___([a-z][a-z0-9]*(?:_[a-z0-9]+)*)___\b")

Answer = tuple[int, ...]  # for each slot, the index of an option


class QuestionError(ValueError):
    """A questions file can't be used, or has no such question. The text says where and why."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]  # IPython shows this in place of our frames


@dataclass(frozen=True)
class Experiment:
    """What every rank runs: `setup`, `code` and `report`, of which the student sees `code`.

    It succeeds if `expect` is then true on every rank or, given `raises`, if it fails so.
    """

    code: str = ""
    setup: str = ""
    report: str = ""
    expect: str = "True"
    raises: str = ""
    caption: str = ""
    world_size: int = 2
    nodes: int = 1
    simulated_gpus: int | None = None
    init: bool = True

    @property
    def cluster(self) -> str:
        """For example "4 ranks on 2 nodes, 2 simulated GPUs a node"."""
        words = counted(self.world_size, "rank")
        if self.nodes > 1:
            words += f" on {self.nodes} nodes"
        if gpus := self.simulated_gpus:
            words += f", {counted(gpus, 'simulated GPU')}" + " a node" * (self.nodes > 1)
        return words


@dataclass(frozen=True)
class Option:
    """One option of a question. `right` names slots, and `why` and `shows` are by slot."""

    text: str
    right: frozenset[str]
    why: Mapping[str, str]
    shows: Mapping[str, str] = field(default_factory=dict)
    claims: str = ""
    run: Experiment | None = None


@dataclass(frozen=True)
class Question:
    """One practice question. A slot is a blank in its code, or the one choice among its options."""

    id: str
    difficulty: str
    prompt: str
    code: str
    options: tuple[Option, ...]
    hint: str
    mistakes: tuple[str, ...]
    solution: str
    run: Experiment
    demos: tuple[Experiment, ...] = ()

    @property
    def blanks(self) -> tuple[str, ...]:
        return tuple(BLANK.findall(self.code))

    @property
    def slots(self) -> tuple[str, ...]:
        return self.blanks or (CHOICE,)

    @property
    def key(self) -> tuple[tuple[int, ...], ...]:
        """For each slot, the options that are right in it."""
        return tuple(
            tuple(index for index, option in enumerate(self.options) if slot in option.right)
            for slot in self.slots
        )

    def is_right(self, answer: Answer) -> bool:
        return all(index in right for index, right in zip(answer, self.key, strict=True))

    def filled(self, answer: Answer) -> str:
        texts = dict(zip(self.slots, (self.options[index].text for index in answer), strict=True))
        return BLANK.sub(lambda blank: texts[blank[1]], self.code)

    def experiment(self, answer: Answer) -> Experiment | None:
        """What trying this answer runs, if anything."""
        if self.blanks:
            return replace(self.run, code=self.filled(answer))
        return self.options[answer[0]].run
