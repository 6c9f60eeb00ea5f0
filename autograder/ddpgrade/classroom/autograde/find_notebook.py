"""Which notebook is graded: one in the lesson's folder, in a zip, or one folder up."""

import fnmatch
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ddpgrade.classroom.autograde.recover import RecoveredNotebook, recover
from ddpgrade.classroom.autograde.reference import ReferenceNotebook
from ddpgrade.classroom.autograde.sandbox import MB
from ddpgrade.classroom.autograde.submission import (
    ABOVE,
    DamagedNotebook,
    is_notebook,
    is_zip,
    read_cells,
)
from ddpgrade.classroom.course import NotGraded

MOST_ZIPPED_FILES = 2000  # of one submission
# An encrypted file raises RuntimeError, as does an unknown compression.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, RuntimeError, OSError, ValueError),
)


@dataclass
class SubmittedFiles:
    """A student's files by name. A zipped one is named as if its zip were a folder."""

    paths: dict[Path, Path] = field(default_factory=dict)
    elsewhere: set[Path] = field(default_factory=set)  # those in a zip, or one folder up
    unread: dict[Path, str] = field(default_factory=dict)  # why a file that may hold work wasn't

    def beside(self, notebook: Path) -> dict[Path, Path]:
        """The files of that notebook's working folder, by their names there."""

        def under(folder: Path, elsewhere: bool) -> dict[Path, Path]:
            return {
                name.relative_to(folder): path
                for name, path in self.paths.items()
                if name.is_relative_to(folder)
                and (name in self.elsewhere) == elsewhere
                and not is_notebook(name)
            }

        if notebook not in self.elsewhere:
            return under(notebook.parent, False)
        return under(Path(), False) | under(notebook.parent, True)


def unpack(
    files: Mapping[Path, Path], into: Path, disk_mb: int, ignore: Sequence[str]
) -> SubmittedFiles:
    """The files that were handed in, and what their zips hold, which is written under `into`."""
    too_large = f"more than half of {disk_mb} MB (c.Sandbox.disk_mb)"
    found = SubmittedFiles({name: path for name, path in files.items() if name.parent != ABOVE})
    room = disk_mb * MB // 2 - sum(path.stat().st_size for path in found.paths.values())
    if room < 0:
        raise NotGraded(f"its files take {too_large}")
    for name, path in files.items():
        if name.parent == ABOVE and path.stat().st_size > room:
            found.unread[name] = f"with {name}, its files take {too_large}"
        elif is_zip(name):
            try:
                with zipfile.ZipFile(path) as archive:
                    members = [each for each in archive.infolist() if _is_wanted(each, ignore)]
                    if not any(is_notebook(Path(each.filename)) for each in members):
                        continue
                    # zipfile reads no more of a file than the size that is declared for it.
                    size = sum(each.file_size for each in members)
                    if size > room:
                        found.unread[name] = f"with {name} unpacked, its files take {too_large}"
                    elif len(found.elsewhere) + len(members) > MOST_ZIPPED_FILES:
                        found.unread[name] = f"{name} holds more than {MOST_ZIPPED_FILES} files"
                    else:
                        room -= size
                        _extract(archive, members, name, into, found)
            except _DAMAGE as error:
                found.unread[name] = f"{name} can't be unpacked ({error})"
        elif name.parent == ABOVE:
            found.paths[name] = path
            found.elsewhere.add(name)
    return found


def _is_wanted(member: zipfile.ZipInfo, ignore: Sequence[str]) -> bool:
    parts = member.filename.replace("\\", "/").split("/")
    unwanted = (*ignore, "", "..", "__MACOSX")  # "" is a folder's end, or an absolute path's start
    return not any(fnmatch.fnmatch(part, pattern) for part in parts for pattern in unwanted)


def _extract(
    archive: zipfile.ZipFile,
    members: Sequence[zipfile.ZipInfo],
    zip_name: Path,
    into: Path,
    found: SubmittedFiles,
) -> None:
    for member in members:
        name = zip_name / member.filename.replace("\\", "/")
        path = into / str(len(found.paths))  # so a name in the zip decides nothing on disk
        with archive.open(member) as packed, path.open("wb") as file:
            shutil.copyfileobj(packed, file)
        found.paths[name] = path
        found.elsewhere.add(name)


def choose(
    files: SubmittedFiles, reference: ReferenceNotebook, taken: Collection[str]
) -> tuple[Path, RecoveredNotebook]:
    """The notebook of the right name, unless the work is plainly in another.

    `taken` are the file names of the lesson's other notebooks.
    """
    expected = Path(f"{reference.name}.ipynb")
    usable: dict[Path, RecoveredNotebook] = {}
    problems, unread = dict[Path, str](), dict(files.unread)
    for name in (name for name in files.paths if is_notebook(name) and name.name not in taken):
        try:
            cells, kernel = read_cells(files.paths[name])
            recovered = recover(reference, cells)
        except NotGraded as problem:
            (unread if isinstance(problem, DamagedNotebook) else problems)[name] = (
                f"{name}: {problem}"
            )
            continue
        # Two lessons may name their cells alike, so out here the ids aren't enough.
        if name in files.elsewhere and not recovered.has_lessons_text:
            if recovered.worked_on:
                unread[name] = (
                    f"{name} may be another lesson's: if not, move it to the lesson's folder"
                )
            continue
        usable[name] = recovered
        if kernel not in (None, reference.notebook.metadata.get("kernelspec", {}).get("name")):
            recovered.notes.append(f"it asked for the kernel {kernel!r}, and ran in ours")

    worked = sorted(name for name in usable if usable[name].worked_on)
    if unread and not worked:  # the work may well be in there
        raise NotGraded(unread[min(unread)])
    if not usable:
        listing = ", ".join(map(str, list(files.paths)[:10])) or "none"
        absent = f"there is no notebook among the files (links aren't followed): {listing}"
        raise NotGraded(problems[min(problems)] if problems else absent)

    candidates = worked or sorted(usable)
    candidates = [name for name in candidates if name not in files.elsewhere] or candidates
    chosen = expected if expected in candidates else candidates[0]
    rivals = [name for name in worked if usable[name].notebook != usable[chosen].notebook]
    notes, others = usable[chosen].notes, ", ".join(map(str, rivals))
    if chosen != expected and set(rivals) & set(candidates):
        raise NotGraded(f"there are different answers in {chosen}, {others}: keep one")
    if rivals:
        notes.append(f"{chosen} was graded, but there are other answers in {others}")
    if chosen != expected:
        notes.insert(0, f"{chosen} was graded in place of {expected}")
    return chosen, usable[chosen]
