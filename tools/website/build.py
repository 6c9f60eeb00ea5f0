"""Building the site: its sources, then its pages, which replace the last site if all went well."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from ddplab.course.atomic import replace_folder, replacing
from ddplab.course.outline import lesson_names

from . import SiteError
from .render import render
from .runs import CachedRuns
from .sources import site_sources

# By this file, a folder is known to hold a site of ours, which a build may replace.
_MARK = "_static/practice-page.js"


def build(root: Path, to: Path, lessons: Sequence[str], cache: Path) -> None:
    """Build the course in `root`, with all its lessons if none is named."""
    known = lesson_names(root / "notebooks")
    if unknown := [lesson for lesson in lessons if lesson not in known]:
        raise SiteError(f"There is no lesson {unknown[0]}. There are: {', '.join(known)}")
    to = to.resolve()
    if to.exists() and not _is_replaceable(to):
        raise SiteError(f"{to} holds something other than a built site. Name a new folder.")

    chosen = [lesson for lesson in known if lesson in lessons or not lessons]
    files = site_sources(root, chosen, CachedRuns(cache))
    with TemporaryDirectory() as scratch:
        sources, pages = Path(scratch, "sources"), Path(scratch, "pages")
        replace_folder(sources, {Path(name): content for name, content in files.items()})
        render(sources, pages)
        with replacing(to) as draft:
            shutil.copytree(pages, draft)


def _is_replaceable(folder: Path) -> bool:
    is_site = (folder / _MARK).is_file() and not (folder / ".git").exists()
    return is_site or (folder.is_dir() and not any(folder.iterdir()))
