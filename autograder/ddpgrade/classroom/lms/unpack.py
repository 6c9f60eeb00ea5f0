"""Arranging what a student handed in as a lesson's folder, without dropping a copy of the work."""

import itertools
from pathlib import PurePosixPath

from ddpgrade.classroom.autograde.submission import is_notebook, is_zip
from ddpgrade.classroom.lms.archive import MAX_FILES, Files, Refused, names_in_zip, unzipped
from ddpgrade.classroom.lms.notebooks import Lessons

TIMESTAMP = PurePosixPath("timestamp.txt")
SECRET = PurePosixPath("submission_secret.txt")


def unpack(files: Files, lessons: Lessons, max_mb: float) -> Files:
    """The notebook's folder, with every other copy of the notebook in it. Grading picks one."""
    receipts = {path: files[path] for path in (TIMESTAMP, SECRET) if path in files}
    zips = [path for path in files if is_zip(path)]
    if len(zips) == 1 and not any(path.suffix == ".ipynb" for path in files):
        inner = _lesson_folder(unzipped(files[zips[0]], max_mb), lessons)
        inner.pop(TIMESTAMP, None)
        taken = {path.parts[0] for path in inner}
        rest = {p: data for p, data in files.items() if p.parts[0] not in taken and p != zips[0]}
        folder = rest | inner
    else:
        folder = _lesson_folder(files, lessons)

    for path in [path for path in folder if _holds_notebook(path, folder[path])]:
        inner = _lesson_folder(unzipped(folder[path], max_mb), lessons)
        if any(lessons.may_hold_work(*file) for file in inner.items()):
            del folder[path]
            home = _free(path.with_name(path.stem.strip(".") or "zip"), folder)
            folder |= {home / name: data for name, data in inner.items()}
        if len(folder) > MAX_FILES or sum(map(len, folder.values())) > max_mb * 10**6:
            raise Refused(
                f"unpacked, it is past the limit of {MAX_FILES} files or {max_mb:g} MB (--max-mb)"
            )
    return receipts | folder


def _lesson_folder(files: Files, lessons: Lessons) -> Files:
    """The files of the folder that holds the notebook. Some hand in their whole course."""
    notebooks = [path for path in files if path.suffix == ".ipynb"]
    homes = {path.parent for path in notebooks if path.name.startswith(lessons.wanted)}
    homes = homes or {path.parent for path in notebooks}
    if len(homes) != 1:
        return dict(files)
    (home,) = homes
    folder = {p.relative_to(home): data for p, data in files.items() if p.is_relative_to(home)}
    for path, data in files.items():
        outside = not path.is_relative_to(home)
        if outside and (lessons.may_hold_work(path, data) or _holds_notebook(path, data)):
            folder[_free(PurePosixPath(path.name), folder)] = data
    return folder


def _holds_notebook(path: PurePosixPath, content: bytes) -> bool:
    return is_zip(path) and any(map(is_notebook, names_in_zip(content)))


def _free(path: PurePosixPath, files: Files) -> PurePosixPath:
    """`path`, with a number in front of its name if a file or a folder has that name."""
    numbered = (path.with_name(f"{n} {path.name[-50:]}") for n in itertools.count(2))
    names = itertools.chain([path], numbered)
    return next(name for name in names if not any(p.is_relative_to(name) for p in files))
