"""The report that ends `ddplab run` and `ddplab explain`: its text, its JSON and its exit code."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from ddplab.analysis import Analysis
from ddplab.analysis.diagnosis import Diagnosis
from ddplab.analysis.findings.finding import Finding, FindingKind
from ddplab.analysis.words import counted

JSON_VERSION = 1

Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 on a finding of level bug.")]
Allow = Annotated[
    list[str] | None,
    typer.Option(metavar="KIND", help="Silence this kind of finding. Give it once for each kind."),
]
JsonFile = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Also write the report as JSON.")
]


@dataclass(frozen=True)
class ReportOptions:
    """The user's choices. Making one refuses a bad choice, before any time is spent on a run."""

    strict: bool = False
    allow: Sequence[str] = ()
    json_file: Path | None = None

    def __post_init__(self) -> None:
        kinds = get_args(FindingKind)
        for kind in self.allow:
            if kind not in kinds:
                raise ValueError(f"--allow knows no kind {kind!r}. There are: {', '.join(kinds)}.")
        check_output("--json", self.json_file, ".json")

    def check_pictures(self, timeline: Path | None, trace: Path | None) -> None:
        """Refuse a bad file for the timeline or the trace, which are written beside the report."""
        check_output("--timeline", timeline, ".png")
        check_output("--trace", trace, ".json")
        if trace and self.json_file and trace.resolve() == self.json_file.resolve():
            raise ValueError("--trace and --json need different files.")


def check_output(option: str, file: Path | None, suffix: str) -> None:
    """Refuse a file that can't be written, or whose name suggests a slip, such as the script's."""
    if file is None:
        return
    if file.suffix.lower() != suffix or not file.parent.is_dir() or file.is_dir():
        raise ValueError(f"{option} needs a {suffix} file in an existing folder, not {file}.")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise ValueError(f"{option} isn't allowed to write {file}.")


def report(
    analysis: Analysis,
    world_size: int,
    options: ReportOptions,
    notes: Sequence[str] = (),
    simulated_gpus: int | None = None,
    *,
    group_formed: bool = True,
    stacks: Mapping[str, str] | None = None,
) -> int:
    """Print the report, write its JSON if asked to, and return the exit code.

    `notes` are what else the reader must know to trust it, such as that a rank's file was cut.
    `stacks` are whole stacks as text, by whose they are. A job that formed no group has shown
    nothing, and so fails under `strict`.
    """
    shown = [finding for finding in analysis.findings if finding.kind not in options.allow]
    notes = [*analysis.unwatched, *notes]
    parts = [f"Stack of {who}:\n{text.rstrip()}" for who, text in (stacks or {}).items()]
    parts += [f"{finding.level} [{finding.kind}]: {finding}" for finding in shown]
    parts += [str(analysis.diagnosis)] if analysis.diagnosis else []
    parts.append("\n".join([*notes, _summary(analysis, shown, simulated_gpus)]))
    typer.echo("".join(f"\n{part}\n" for part in parts), err=True, nl=False)
    has_bug = any(finding.level == "bug" for finding in shown)
    code = int(bool(analysis.diagnosis) or (options.strict and (has_bug or not group_formed)))
    if options.json_file:
        document = {
            "version": JSON_VERSION,
            "exit_code": code,
            "world_size": world_size,
            "simulated_gpus": simulated_gpus,
            "group_formed": group_formed,
            "diagnosis": analysis.diagnosis and _problem(analysis.diagnosis),
            "findings": [
                _problem(finding) | {"level": finding.level, "allowed": finding not in shown}
                for finding in analysis.findings
            ],
            "checked": analysis.checked,
            "notes": notes,
            "stacks": stacks or {},
        }
        options.json_file.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    return code


def _summary(analysis: Analysis, shown: list[Finding], simulated_gpus: int | None) -> str:
    bugs = sum(finding.level == "bug" for finding in shown)
    found = f"found {counted(bugs, 'silent bug')} and {counted(len(shown) - bugs, 'caution')}"
    if allowed := len(analysis.findings) - len(shown):
        found += f", besides {allowed} that you allow"
    where = ", on simulated GPUs," if simulated_gpus else ""
    if not analysis.checked:
        return f"ddplab{where} saw nothing that it could check for silent bugs."
    return "\n  ".join([f"ddplab{where} {found}. It checked:", *analysis.checked])


def _problem(problem: Diagnosis | Finding) -> dict[str, Any]:
    evidence = [
        {
            "ranks": row.ranks,
            "doing": row.doing,
            "file": row.site and row.site.file,
            "line": row.site and row.site.line,
            "code": row.site and row.site.text,
            "note": row.note,
        }
        for row in problem.evidence
    ]
    fields = {name: getattr(problem, name) for name in ("kind", "ranks", "cause", "advice")}
    return fields | {"evidence": evidence}
