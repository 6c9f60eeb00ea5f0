"""Reading the files of a zip or a folder, with limits on their paths, number and size."""

import fnmatch
import io
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from ddpgrade.classroom.course import CourseError

MAX_FILES = 1000  # In one submission.
MAX_TOTAL_MB = 10_000  # In one zip or folder.
_MAX_NAME_BYTES, _MAX_DEPTH = 255, 20
_IGNORED = ("__MACOSX", ".*", "Thumbs.db", "desktop.ini", "__pycache__", "*.pyc")
_UTF8_FLAG = 0x800
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError)

Files = dict[PurePosixPath, bytes]


class Refused(CourseError):
    """A submission that can't be collected. The text says why, as the rest of a sentence."""


@dataclass(frozen=True)
class Entry:
    """A file in a zip or a folder, not yet read. `size` is only what the listing claims."""

    path: PurePosixPath
    size: int
    open: Callable[[], IO[bytes]] | None  # None for a link, a pipe or a device.
    zipped_at: str | None = None  # Its date in a zip, in ISO form.


@contextmanager
def open_archive(source: Path) -> Iterator[list[Entry]]:
    """List the files of a zip or a folder. They can be read until the block ends."""
    if source.is_dir():
        yield _within_total(source, folder_entries(source))
        return
    if not source.exists():
        raise CourseError(f"There is no {source}.")
    try:
        with zipfile.ZipFile(source) as archive:
            yield _within_total(source, _zip_entries(archive))
    except zipfile.BadZipFile as error:
        raise CourseError(f"{source} is no zip, or was cut short. Download it again.") from error
    except Refused as error:
        raise CourseError(f"Nothing was collected from {source}: {error}") from error


def folder_entries(folder: Path) -> list[Entry]:
    def fail(error: OSError) -> None:
        raise Refused(f"{error.filename} can't be read: {error.strerror}")

    entries = []
    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not _is_ignored([name])]
        for path in (Path(parent, name) for name in [*folders, *files] if not _is_ignored([name])):
            status = path.lstat()
            if not stat.S_ISDIR(status.st_mode):
                # A link would let a student hand in the master, or read it in their feedback.
                read = partial(_open_plain, path) if stat.S_ISREG(status.st_mode) else None
                name = PurePosixPath(*path.relative_to(folder).parts)
                entries.append(Entry(name, status.st_size, read))
    return sorted(entries, key=lambda entry: entry.path)


def read_files(entries: Sequence[Entry], max_mb: float) -> Files:
    """Read one student's files. Raises `Refused` at a link, a damaged file or a limit."""
    if len(entries) > MAX_FILES:
        raise Refused(f"it has {len(entries)} files, and the limit is {MAX_FILES}")
    files: Files = {}
    room = int(max_mb * 10**6)
    for entry in entries:
        name, parts = str(entry.path), entry.path.parts
        if entry.open is None:
            raise Refused(f"{name!r} is a link or a special file")
        if len(parts) > _MAX_DEPTH or max(len(os.fsencode(p)) for p in parts) > _MAX_NAME_BYTES:
            raise Refused(f"the path {name[:60]!r} is too long")
        if entry.path in files:
            raise Refused(f"it has {name!r} twice")
        try:
            with entry.open() as stream:
                # The stated size may be a lie, so the reading is bounded too.
                files[entry.path] = stream.read(room + 1) if entry.size <= room else b""
        except _DAMAGE as error:
            raise Refused(f"{name!r} can't be read: {error}") from error
        room -= max(entry.size, len(files[entry.path]))
        if room < 0:
            raise Refused(f"{name!r} takes it past the limit of {max_mb:g} MB (--max-mb)")
    if both := {parent for path in files for parent in path.parents} & set(files):
        raise Refused(f"{str(min(both))!r} is both a file and a folder")
    return files


def unzipped(content: bytes, max_mb: float) -> Files:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return read_files(_zip_entries(archive), max_mb)
    except _DAMAGE as error:
        raise Refused(f"the student's own zip is damaged: {error}") from error


def names_in_zip(content: bytes) -> list[PurePosixPath]:
    """The names that a zip lists. There are none if it is no zip."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return [PurePosixPath(name) for name in archive.namelist()]
    except _DAMAGE:
        return []


def _zip_entries(archive: zipfile.ZipFile) -> list[Entry]:
    entries = []
    for member in archive.infolist():
        name = _member_name(member).replace("\\", "/")
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or re.search(r"(^|/)[A-Za-z]:", name):
            raise Refused(f"the path {name!r} leads out of the zip")
        if path.parts and not name.endswith("/") and not _is_ignored(path.parts):
            # Python inflates the other methods without a bound on memory.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Refused(f"{name!r} has an unusual compression. Unpack and zip it again")
            plain = stat.S_IFMT(member.external_attr >> 16) in (0, stat.S_IFREG)
            read = partial(archive.open, member) if plain else None
            date = "{:04}-{:02}-{:02}T{:02}:{:02}:{:02}".format(*member.date_time)
            entries.append(Entry(path, member.file_size, read, date))
    return entries


def _member_name(member: zipfile.ZipInfo) -> str:
    """A member's name, tried as UTF-8 first: many programs write that and set no flag for it."""
    if member.flag_bits & _UTF8_FLAG:
        return member.filename
    try:
        return member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def _open_plain(path: Path) -> IO[bytes]:
    # In the exchange, its owner could swap the file for a link or a pipe after it was listed.
    flags = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
    return open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags))


def _is_ignored(parts: Sequence[str]) -> bool:
    return any(fnmatch.fnmatch(part, pattern) for part in parts for pattern in _IGNORED)


def _within_total(source: Path, entries: list[Entry]) -> list[Entry]:
    if sum(entry.size for entry in entries) > MAX_TOTAL_MB * 10**6:
        raise CourseError(f"{source} holds more than the limit of {MAX_TOTAL_MB} MB.")
    return entries
