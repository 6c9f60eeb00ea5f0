"""Test the checks with mutants: copies of the masters' solutions with one small fault each.

Every mutant must fail its exercise's visible or hidden test. One that is still right by the
statement is listed in answers/LESSON.equivalent.toml, on a line of "its name" = "the reason".
Outcomes are kept in .mutants/, so a run that was stopped goes on where it was.

Exits with 1 if there is something to mend, and otherwise with 3 if some mutants are not run yet.
"""

import contextlib
import json
import math
import random
import shutil
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from mutation.cache import Cache
from mutation.equivalents import ListError, equivalents_in
from mutation.operators import Mutant, mutants_of
from mutation.running import Outcome, outcome_of
from mutation.solutions import Solution, solutions_in
from typer import Option

import ddpgrade

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = Path(ddpgrade.__file__).parent
FAULTS = ("survived", "stale", "undecided")  # stale: listed as equivalent, and yet it fails

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
def main(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Lessons (03_samplers, or 03) and exercises. By default, all."),
    ] = None,
    survivors: Annotated[
        bool, Option("--survivors", help="Don't rerun what failed before the checks changed.")
    ] = False,
    verdicts: Annotated[
        int, Option(min=0, help="Show every mutant, with this many lines of its verdict.")
    ] = 0,
    seconds: Annotated[
        float, Option(min=0, help="Start no mutant after this long. With 0, only report.")
    ] = math.inf,
    sample: Annotated[
        int | None, Option(min=1, help="Take only this many of each lesson, always the same ones.")
    ] = None,
    cache: Annotated[Path, Option(help="Where outcomes are kept.")] = ROOT / ".mutants",
) -> None:
    deadline = time.monotonic() + seconds
    total: Counter[str] = Counter()
    for lesson, (chosen, listed) in select(names or []).items():
        if sample:
            chosen = random.Random(0).sample(chosen, min(sample, len(chosen)))
        outcomes = Cache(cache.resolve() / lesson, files_of_checks(lesson))
        counts: Counter[str] = Counter()
        proven: set[str] = set()
        with tempfile.TemporaryDirectory(prefix="ddplab-") as scratch:
            folder = shutil.copytree(ROOT / "source" / lesson, Path(scratch, lesson))
            for solution, mutant in chosen:
                outcome = outcomes.get(solution, mutant, old_failures=survivors)
                if outcome is None and time.monotonic() < deadline:
                    with contextlib.chdir(folder):
                        if solution.id not in proven:
                            prove(solution)
                            proven.add(solution.id)
                        outcome = outcome_of(solution, mutant.source)
                    outcomes.put(solution, mutant, outcome)
                state = state_of(outcome, mutant.name in listed)
                counts[state] += 1
                if verdicts or state in FAULTS:
                    show(state, mutant, outcome, verdicts)
        print(summary(lesson, counts), flush=True)
        total += counts
    print(summary("In all", total))
    raise typer.Exit(1 if any(total[state] for state in FAULTS) else 3 if total["not run"] else 0)


def select(names: list[str]) -> dict[str, tuple[list[tuple[Solution, Mutant]], dict[str, str]]]:
    """By lesson: the mutants that `names` ask for, and the lesson's list of equivalents."""
    selected, known = {}, set()
    for master in sorted(ROOT.glob("source/[!.]*/*.ipynb")):
        lesson = master.parent.name
        solutions, wanted = solutions_in(master), set()
        for solution in solutions:
            aliases = {lesson, lesson.partition("_")[0], solution.id}
            aliases |= {test.exercise for test in solution.tests}
            known |= aliases
            if not names or aliases & set(names):
                wanted.add(solution.id)
        if wanted:
            every = [(each, mutant) for each in solutions for mutant in mutants_of(each.source)]
            file = ROOT / "answers" / f"{lesson}.equivalent.toml"
            listed = equivalents_in(file, {mutant.name for _, mutant in every})
            selected[lesson] = [pair for pair in every if pair[0].id in wanted], listed
    if unknown := [name for name in names if name not in known]:
        raise typer.BadParameter(f"There is no lesson or exercise {unknown[0]!r}.")
    return selected


def files_of_checks(lesson: str) -> list[Path]:
    return [
        *PACKAGE.glob("kit/*.py"),
        *PACKAGE.glob(f"exercises/lesson{lesson}/*.py"),
        *ROOT.glob(f"source/{lesson}/*.py"),
    ]


def prove(solution: Solution) -> None:
    """Exit unless the solution itself passes. A mutant's failure would mean nothing otherwise."""
    outcome = outcome_of(solution, solution.source)
    if outcome.state != "survived":
        sys.exit(f"The master's own {solution.id} doesn't pass.\n{outcome.verdict}")


def state_of(outcome: Outcome | None, listed: bool) -> str:
    if outcome is None:
        return "not run"
    if listed and outcome.state != "undecided":
        return "equivalent" if outcome.state == "survived" else "stale"
    return outcome.state


def show(state: str, mutant: Mutant, outcome: Outcome | None, lines: int) -> None:
    hidden = " (hidden test)" if outcome and outcome.hidden else ""
    print(f"{state}{hidden}: {json.dumps(mutant.name)}", flush=True)  # quoted as TOML wants it
    if outcome and outcome.verdict:
        shown = outcome.verdict.splitlines()[: None if state in FAULTS else lines]
        print(textwrap.indent("\n".join(shown), "    "))


def summary(title: str, counts: Counter[str]) -> str:
    states = ["failed", "equivalent", *(state for state in (*FAULTS, "not run") if counts[state])]
    return f"{title}: {counts.total()} mutants, " + ", ".join(f"{counts[s]} {s}" for s in states)


if __name__ == "__main__":
    try:
        app()
    except ListError as error:
        sys.exit(str(error))
