"""The files that Sphinx is given. It sees nothing else, so it can publish nothing else."""

from collections.abc import Sequence
from pathlib import Path

import nbformat

from ddplab.quiz.load import FILE_NAME, load

from . import SiteError
from .lessons import public_notebook
from .links import relinked
from .manual import home_page, manual_pages, secret_lines, without_secrets
from .questions import question_html
from .runs import CachedRuns


def site_sources(root: Path, lessons: Sequence[str], runs: CachedRuns) -> dict[str, bytes]:
    """Each file's content, by its path on the site."""
    manual = manual_pages(root)
    pages = {lesson: f"notebooks/{lesson}/{lesson}.ipynb" for lesson in lessons}
    copied = _pictures(root) | _handouts(root, lessons)
    public = copied | {page: page for page in manual} | {"README.md": "index.md"}
    public |= {page: f"lessons/{lesson}.ipynb" for lesson, page in pages.items()}
    # A lesson's handouts are beside its master too, and the home page stands in for the welcome.
    public |= {path.replace("notebooks/", "source/", 1): copy for path, copy in copied.items()}
    public |= {"notebooks/Welcome.ipynb": "index.md", "LICENSE": "LICENSE.txt"}

    files = {copy: (root / path).read_bytes() for path, copy in copied.items()}
    files["LICENSE.txt"] = (root / "LICENSE").read_bytes()
    secrets = secret_lines(root)
    for page in ["README.md", *manual]:
        text = without_secrets((root / page).read_text(encoding="utf-8"), secrets)
        text = relinked(text, page, public)
        if page == "README.md":
            text = home_page(text, {name: public[path] for name, path in pages.items()}, manual)
        files[public[page]] = text.encode()
    for lesson, page in pages.items():
        notebook = _lesson(root, lesson, runs)
        for cell in notebook.cells:
            if cell.cell_type == "markdown":
                cell.source = relinked(cell.source, page, public)
        files[public[page]] = nbformat.writes(notebook).encode()
    return files


def _lesson(root: Path, lesson: str, runs: CachedRuns) -> nbformat.NotebookNode:
    def html(question_id: str) -> str:
        questions = load(root / "notebooks" / lesson)
        if question_id not in questions:
            raise SiteError(f"{lesson}'s {FILE_NAME} has no question {question_id!r}.")
        return question_html(questions[question_id], lesson, runs)

    made, reused = runs.made, runs.reused
    notebook = public_notebook(root, lesson, html)
    print(f"{lesson}: {runs.made - made} runs made, {runs.reused - reused} reused", flush=True)
    return notebook


def _pictures(root: Path) -> dict[str, str]:
    files = (file for file in root.glob("docs/*") if file.suffix in (".png", ".jpg", ".svg"))
    return {f"docs/{file.name}": f"docs/{file.name}" for file in files}


def _handouts(root: Path, lessons: Sequence[str]) -> dict[str, str]:
    """The files that students get beside a lesson. Sphinx publishes those that a page links to."""
    return {
        f"notebooks/{lesson}/{file.name}": f"handouts/{lesson}/{file.name}"
        for lesson in lessons
        for file in (root / "notebooks" / lesson).iterdir()
        if file.is_file() and file.suffix != ".ipynb"
    }
