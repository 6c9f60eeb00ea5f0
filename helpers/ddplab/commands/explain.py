"""`ddplab explain`: the diagnosis and findings of a job that `ddplab.record` recorded."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ddplab.analysis.chrome_trace import save_chrome_trace
from ddplab.analysis.communication import formed_a_group
from ddplab.analysis.stored import PATIENCE, StoredRun, analyze_stored
from ddplab.analysis.words import counted
from ddplab.commands.report import Allow, JsonFile, ReportOptions, Strict, report
from ddplab.recording.watch_files import look_at
from ddplab.trace.record_folder import Attempt, Listing, list_folder

_MOST_LISTED = 5
_MOST_LANES = 64


def explain(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `--to` named.")],
    attempt: Annotated[
        int | None, typer.Option(metavar="N", help="An earlier start in DIR, counted from 0.")
    ] = None,
    patience: Annotated[
        float, typer.Option(metavar="SECONDS", help="Waiting so long for a busy rank is a hang.")
    ] = PATIENCE,
    timeline: Annotated[Path | None, typer.Option(help="Save the timeline as this PNG.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Save this JSON trace, for Perfetto.")] = None,
    strict: Strict = False,
    allow: Allow = None,
    json_file: JsonFile = None,
) -> None:
    """Diagnose a recorded job from its files, while it hangs or afterwards."""
    try:
        options = ReportOptions(strict, allow or (), json_file)
        options.check_pictures(timeline, trace)
        if not patience >= 1:
            raise ValueError(f"--patience must be at least 1 second, not {patience:g}.")
        if not folder.is_dir():
            raise ValueError(f"There is no folder {str(folder)!r}.")
        listing = list_folder(folder)
        number = _chosen(listing, attempt, folder)
        chosen = listing.attempts[number]
        if timeline and chosen.header.world_size > _MOST_LANES:
            raise ValueError(f"--timeline draws up to {_MOST_LANES} ranks. Use --trace.")
        run = _analyzed(chosen, patience)
        notes = [*_about(listing, number), *run.notes, *_unreadable(listing)]
        formed = formed_a_group(run.history)
        code = report(run.analysis, chosen.header.world_size, options, notes, group_formed=formed)
        if trace:
            save_chrome_trace(trace, run.trace, run.spans, run.diagnosis)
        if timeline:
            from ddplab.plots.timeline import draw_timeline

            draw_timeline(run).savefig(timeline)
    except (ValueError, OSError) as error:
        typer.echo(f"ddplab: {error}", err=True)
        raise typer.Exit(2) from None
    raise typer.Exit(code)


def _chosen(listing: Listing, attempt: int | None, folder: Path) -> int:
    count = len(listing.attempts)
    if not count:
        advice = f"Record a job with `torchrun ... -m ddplab.record --to {folder} SCRIPT`."
        reasons = list(_unreadable(listing)) or [advice]
        raise ValueError("\n".join([f"{folder} holds no record that can be read.", *reasons]))
    if attempt is not None and not 0 <= attempt < count:
        raise ValueError(f"--attempt must be from 0 to {count - 1}, not {attempt}.")
    return count - 1 if attempt is None else attempt


def _analyzed(attempt: Attempt, patience: float) -> StoredRun:
    with _without_collection():
        if not (sightings := look_at(attempt)):
            raise ValueError("The job's files were removed while they were being read.")
        try:
            return analyze_stored(sightings, attempt.header.world_size, patience)
        except Exception as error:  # every line had the right checksum, so this is no accident
            raise ValueError(f"The files hold what no rank writes: {error!r}") from error


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector would search the growing heap of events again and again, for nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _about(listing: Listing, number: int) -> Iterator[str]:
    chosen, count = listing.attempts[number], len(listing.attempts)
    hosts = {file.header.host for file in chosen.files.values()}
    started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(chosen.header.created))
    size = f"{counted(chosen.header.world_size, 'rank')} on {counted(len(hosts), 'host')}"
    yield f"This is attempt {number}, of {size}, which started at {started}."
    if count > 1:
        yield f"The folder holds attempts 0 to {count - 1}, oldest first. --attempt N chooses one."


def _unreadable(listing: Listing) -> Iterator[str]:
    for path, reason in list(listing.unreadable.items())[:_MOST_LISTED]:
        yield f"{path.name} {reason}."
    if (more := len(listing.unreadable) - _MOST_LISTED) > 0:
        yield f"{more} more can't be read either."
