"""From a lesson's questions.toml to questions. docs/practice-questions.md gives the format."""

import os
import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ddplab.launcher.arguments import check_cluster
from ddplab.quiz.model import BLANK, CHOICE, LETTERS, Experiment, Option, Question, QuestionError

if TYPE_CHECKING:
    from ddplab.quiz.schema import OptionTable, QuestionTable, RunTable

FILE_NAME = "questions.toml"
VERSION = 1

_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_ELSEWHERE = "elsewhere"


def question_ids(folder: str | os.PathLike[str]) -> list[str]:
    """The ids of a lesson's questions, in order. A lesson without the file has none."""
    return list(load(folder)) if Path(folder, FILE_NAME).exists() else []


def load(folder: str | os.PathLike[str]) -> dict[str, Question]:
    """A lesson's questions, by id. Raises `QuestionError` for the first mistake in the file."""
    from ddplab.quiz.schema import question_tables

    path = Path(folder, FILE_NAME).absolute()
    name = f"{path.parent.name}/{FILE_NAME}"
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise QuestionError(
            f"There is no {FILE_NAME} in {path.parent}. A notebook needs the one from its "
            "lesson's folder; `ddplab start` brings back a missing file."
        ) from None
    except OSError as error:
        raise QuestionError(f"{name} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise QuestionError(f"{name} must be saved as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise QuestionError(f"{name}{_near(path, str(error))}: not valid TOML: {error}.") from None

    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise QuestionError(f"{name} is for a newer ddplab (format {version}). Upgrade ddplab.")
    if version != VERSION:
        _fail(name, f"the file must begin with `version = {VERSION}`.")
    questions: dict[str, Question] = {}
    for table in question_tables(document, name):
        place = f"{name}, question {table.id!r}"
        if table.id in questions:
            _fail(place, "an earlier question has the same id.")
        questions[table.id] = _question(table, place)
    return questions


def _fail(place: str, cause: str) -> NoReturn:
    raise QuestionError(f"{place}: {cause}") from None


def _near(path: Path, complaint: str) -> str:
    """The question in which the TOML parser gave up, if that can be told."""
    line = re.search(r"at line (\d+)", complaint)
    above = path.read_text(encoding="utf-8-sig").split("\n")[: int(line[1])] if line else []
    ids = re.findall(r"""(?m)^id *= *["'](.+?)["']""", "\n".join(above).split("[[question]]")[-1])
    return f", question {ids[0]!r}" if ids else ""


def _question(table: "QuestionTable", place: str) -> Question:
    if not _ID.fullmatch(table.id):
        _fail(place, "an id is made of letters, digits, _ and -.")
    blanks = BLANK.findall(table.code)
    if len(set(blanks)) < len(blanks):
        _fail(place, "two blanks have the same name.")
    if "___" in BLANK.sub("", table.code):
        _fail(place, "a blank is written ___name___, in lower case and apart from other names.")
    if blanks and table.run.code is not None:
        _fail(f"{place}, run", "with blanks, what runs is the question's own `code`.")

    run = _experiment(table.run, f"{place}, run", Experiment(code=table.code))
    question = Question(
        id=table.id,
        difficulty=table.difficulty,
        prompt=table.prompt,
        code=table.code,
        options=tuple(
            _option(option, f"{place}, option {number}", blanks, run)
            for number, option in enumerate(table.option, start=1)
        ),
        hint=table.hint,
        mistakes=tuple(table.mistakes),
        solution=table.solution,
        run=run,
        demos=tuple(
            _runnable(demo, f"{place}, demo {number}", run)
            for number, demo in enumerate(table.demo, start=1)
        ),
    )
    _check_key(question, place)
    return question


def _check_key(question: Question, place: str) -> None:
    options = question.options
    if not 2 <= len(options) <= len(LETTERS):
        _fail(place, f"a question has 2 to {len(LETTERS)} options, and this has {len(options)}.")
    if len({option.text for option in options}) < len(options):
        _fail(place, "two options have the same text.")
    for slot, right in zip(question.slots, question.key, strict=True):
        where = f" in the blank `{slot}`" if question.blanks else ""
        if len(right) in (0, len(options)):
            _fail(place, f"{'every' if right else 'no'} option is right{where}.")
    if question.blanks:
        _compile(place, "code", question.filled(tuple(right[0] for right in question.key)))
    if question.blanks and question.demos:
        _fail(place, "a question with blanks has no `demo`: it runs the student's answer.")
    if question.demos and not all(option.claims for option in options if option.right):
        _fail(place, "with a `demo`, the right option needs `claims`: words that the demo prints.")
    if not question.demos and any(option.claims for option in options):
        _fail(place, "`claims` is about a `demo`, and there is none.")


def _option(table: "OptionTable", place: str, blanks: list[str], shared: Experiment) -> Option:
    slots = blanks or [CHOICE]
    if blanks and (misplaced := sorted(table.model_fields_set & {"claims", "run"})):
        _fail(place, f"`{misplaced[0]}` is for multiple choice, and this question has a blank.")
    if blanks and "\n" in table.text:
        _fail(place, "an option for a blank is one line.")
    if isinstance(table.right, list):
        right = frozenset(table.right)
    elif len(slots) == 1:
        right = frozenset(slots if table.right else [])
    else:
        _fail(place, "`right` must be a list of blanks, since there are several.")
    if unknown := sorted(right - set(blanks or right & {CHOICE})):
        _fail(place, f"`right` names `{unknown[0]}`, and the code has no such blank.")

    why = _by_slot(table.why, f"{place}, why", slots, right)
    for slot in slots:
        if slot not in right and slot not in why:
            _fail(
                place, "`why` must say what is wrong with it" + f" in `{slot}`" * bool(blanks) + "."
            )
    run = _runnable(table.run, f"{place}, run", shared) if table.run else None
    shows = _by_slot(table.shows, f"{place}, shows", slots, right)
    if shows and not (blanks or run):
        _fail(place, "`shows` is about this option's `run`, and it has none.")
    return Option(table.text, right, why, shows, table.claims, run)


def _by_slot(
    texts: str | dict[str, str], place: str, slots: list[str], right: frozenset[str]
) -> dict[str, str]:
    """An option's `why` or `shows`, by slot.

    One text stands for the slots where the option is wrong, or for all if there are none.
    """
    from ddplab.quiz.schema import unknown_key

    wrong = [slot for slot in slots if slot not in right]
    if isinstance(texts, str):
        return dict.fromkeys(wrong or slots, texts)
    if complaint := unknown_key(texts, [*slots, _ELSEWHERE]):
        _fail(place, complaint)
    rest = dict.fromkeys(wrong, texts[_ELSEWHERE]) if _ELSEWHERE in texts else {}
    return rest | {slot: texts[slot] for slot in slots if slot in texts}


def _runnable(table: "RunTable", place: str, shared: Experiment) -> Experiment:
    experiment = _experiment(table, place, shared)
    if not experiment.code:
        _fail(place, "there is no `code` to run.")
    _compile(place, "code", experiment.code)
    return experiment


def _experiment(table: "RunTable", place: str, base: Experiment) -> Experiment:
    experiment = replace(base, **table.model_dump(exclude_unset=True))
    try:
        check_cluster(experiment.world_size, experiment.nodes, None, experiment.simulated_gpus)
    except ValueError as error:
        _fail(place, str(error))
    _compile(place, "setup", experiment.setup)
    _compile(place, "report", experiment.report)
    _compile(place, "expect", experiment.expect, "eval")
    return experiment


def _compile(place: str, key: str, code: str, mode: str = "exec") -> None:
    try:
        compile(code, key, mode)
    except (SyntaxError, ValueError) as error:
        _fail(place, f"`{key}` is not valid Python: {error}.")
