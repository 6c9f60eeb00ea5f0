"""From a lesson's questions.toml to questions. docs/practice-questions.md gives the format."""

import os
import re
import tomllib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ddplab.launcher.arguments import check_cluster
from ddplab.quiz.model import BLANK, CHOICE, DIFFICULTIES, LETTERS, Experiment, Option, Question
from ddplab.quiz.schema import QuestionError, Table

FILE_NAME = "questions.toml"
VERSION = 1

_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_QUESTION_KEYS = "id difficulty prompt code hint mistakes solution option run demo".split()  # noqa: SIM905
_RUN_KEYS = [field.name for field in fields(Experiment)]
_ELSEWHERE = "elsewhere"


def question_ids(folder: str | os.PathLike[str]) -> list[str]:
    """The ids of a lesson's questions, in order. A lesson without the file has none."""
    return list(load(folder)) if Path(folder, FILE_NAME).exists() else []


def load(folder: str | os.PathLike[str]) -> dict[str, Question]:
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
    top = Table(document, name, ["version", "question"])
    if top.get("version", int, None) != VERSION:
        top.fail(f"the file must begin with `version = {VERSION}`.")
    questions: dict[str, Question] = {}
    for number, values in enumerate(top.get("question", list, []), start=1):
        label = values.get("id", number) if isinstance(values, dict) else number
        table = Table(values, f"{name}, question {label!r}", _QUESTION_KEYS)
        question = _question(table)
        if question.id in questions:
            table.fail("an earlier question has the same id.")
        questions[question.id] = question
    return questions


def _near(path: Path, complaint: str) -> str:
    """The question in which the TOML parser gave up, if that can be told."""
    line = re.search(r"at line (\d+)", complaint)
    above = path.read_text(encoding="utf-8-sig").split("\n")[: int(line[1])] if line else []
    ids = re.findall(r"""(?m)^id *= *["'](.+?)["']""", "\n".join(above).split("[[question]]")[-1])
    return f", question {ids[0]!r}" if ids else ""


def _question(table: Table) -> Question:
    if not _ID.fullmatch(table.text("id")):
        table.fail("an id is made of letters, digits, _ and -.")
    if (difficulty := table.text("difficulty")) not in DIFFICULTIES:
        table.fail(f"`difficulty` must be easy, medium or hard, not {difficulty!r}.")
    code = table.text("code", "")
    blanks = BLANK.findall(code)
    if len(set(blanks)) < len(blanks):
        table.fail("two blanks have the same name.")
    if "___" in BLANK.sub("", code):
        table.fail("a blank is written ___name___, in lower case and apart from other names.")

    shared = Table(table.get("run", dict, {}), f"{table.place}, run", _RUN_KEYS)
    if blanks and "code" in shared.values:
        shared.fail("with blanks, what runs is the question's own `code`.")
    run = _experiment(shared, Experiment(code=code))
    options = tuple(
        _option(values, f"{table.place}, option {number}", blanks, run)
        for number, values in enumerate(table.get("option", list), start=1)
    )
    demos = tuple(
        _runnable(Table(values, f"{table.place}, demo {number}", _RUN_KEYS), run)
        for number, values in enumerate(table.get("demo", list, []), start=1)
    )
    question = Question(
        id=table.text("id"),
        difficulty=difficulty,
        prompt=table.text("prompt"),
        code=code,
        options=options,
        hint=table.text("hint"),
        mistakes=table.texts("mistakes"),
        solution=table.text("solution"),
        run=run,
        demos=demos,
    )
    _check_key(question, table)
    return question


def _check_key(question: Question, table: Table) -> None:
    options = question.options
    if not 2 <= len(options) <= len(LETTERS):
        table.fail(f"a question has 2 to {len(LETTERS)} options, and this has {len(options)}.")
    if len({option.text for option in options}) < len(options):
        table.fail("two options have the same text.")
    if not question.mistakes:
        table.fail("`mistakes` is empty.")
    for slot, right in zip(question.slots, question.key, strict=True):
        where = f" in the blank `{slot}`" if question.blanks else ""
        if len(right) in (0, len(options)):
            table.fail(f"{'every' if right else 'no'} option is right{where}.")
    if question.blanks:
        _compile(table, "code", question.filled(tuple(right[0] for right in question.key)))
    if question.blanks and question.demos:
        table.fail("a question with blanks has no `demo`: it runs the student's answer.")
    if question.demos and not all(option.claims for option in options if option.right):
        table.fail("with a `demo`, the right option needs `claims`: words that the demo prints.")
    if not question.demos and any(option.claims for option in options):
        table.fail("`claims` is about a `demo`, and there is none.")


def _option(values: Any, place: str, blanks: list[str], shared: Experiment) -> Option:
    keys = ["text", "right", "why", "shows"] + ([] if blanks else ["claims", "run"])
    table = Table(values, place, keys)
    text, slots = table.text("text"), blanks or [CHOICE]
    if blanks and "\n" in text:
        table.fail("an option for a blank is one line.")
    if len(slots) == 1 and not isinstance(table.values.get("right"), list):
        right = frozenset(slots if table.get("right", bool, False) else [])
    else:
        right = frozenset(table.texts("right", []))
    if unknown := sorted(right - set(blanks or right & {CHOICE})):
        table.fail(f"`right` names `{unknown[0]}`, and the code has no such blank.")

    why = _by_slot(table, "why", slots, right)
    for slot in slots:
        if slot not in right and slot not in why:
            table.fail(
                "`why` must say what is wrong with it" + f" in `{slot}`" * bool(blanks) + "."
            )
    run = None
    if "run" in table.values:
        run = _runnable(Table(table.values["run"], f"{place}, run", _RUN_KEYS), shared)
    shows = _by_slot(table, "shows", slots, right)
    if shows and not (blanks or run):
        table.fail("`shows` is about this option's `run`, and it has none.")
    return Option(text, right, why, shows, table.text("claims", ""), run)


def _by_slot(table: Table, key: str, slots: list[str], right: frozenset[str]) -> dict[str, str]:
    """One text stands for the slots where the option is wrong, or for all if there are none."""
    wrong = [slot for slot in slots if slot not in right]
    if not isinstance(table.values.get(key), dict):
        return dict.fromkeys(wrong or slots, table.text(key)) if key in table.values else {}
    texts = Table(table.values[key], f"{table.place}, {key}", [*slots, _ELSEWHERE])
    rest = dict.fromkeys(wrong, texts.text(_ELSEWHERE)) if _ELSEWHERE in texts.values else {}
    return rest | {slot: texts.text(slot) for slot in slots if slot in texts.values}


def _runnable(table: Table, shared: Experiment) -> Experiment:
    experiment = _experiment(table, shared)
    if not experiment.code:
        table.fail("there is no `code` to run.")
    _compile(table, "code", experiment.code)
    return experiment


def _experiment(table: Table, base: Experiment) -> Experiment:
    kinds = {"world_size": int, "nodes": int, "simulated_gpus": int, "init": bool}
    changes: dict[str, Any] = {
        key: table.get(key, kinds[key]) if key in kinds else table.text(key, "")
        for key in table.values
    }
    experiment = replace(base, **changes)
    try:
        check_cluster(experiment.world_size, experiment.nodes, None, experiment.simulated_gpus)
    except ValueError as error:
        table.fail(str(error))
    _compile(table, "setup", experiment.setup)
    _compile(table, "report", experiment.report)
    _compile(table, "expect", experiment.expect, "eval")
    return experiment


def _compile(table: Table, key: str, code: str, mode: str = "exec") -> None:
    try:
        compile(code, key, mode)
    except (SyntaxError, ValueError) as error:
        table.fail(f"`{key}` is not valid Python: {error}.")
