"""The manual's pages, and the navigation that the README's tables give them."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from .lessons import read_notebook

_REGION = re.compile(r"(?ms)^[ \t]*### BEGIN (SOLUTION|HIDDEN TESTS)\n.*?### END \1")
_NO_SECRET = re.compile(r"(import|from) |\.*$")
_LEFT_OUT = "...  # from a real lesson, so it is left out here"


def manual_pages(root: Path) -> list[str]:
    """The pages' paths, in the order of the README's table. Any that it lacks come last."""
    readme = (root / "README.md").read_text(encoding="utf-8")
    listed = re.findall(r"(?m)^\| \[[^]]+\]\(([^)#]+)\) \|", readme)
    files = [*sorted(root.glob("docs/*.md")), *root.glob("CHANGELOG.md")]
    pages = [file.relative_to(root).as_posix() for file in files]
    return sorted(pages, key=lambda page: listed.index(page) if page in listed else len(listed))


def home_page(readme: str, lessons: dict[str, str], manual: Sequence[str]) -> str:
    """The README with the navigation, and with a link for each lesson in its table."""
    for lesson, page in lessons.items():
        readme = readme.replace(f"| `{lesson}` |", f"| [`{lesson}`]({page}) |")
    return readme + _toctree("Lessons", lessons.values()) + _toctree("Manual", manual)


def _toctree(caption: str, pages: Iterable[str]) -> str:
    return "\n".join(["\n```{toctree}", f":caption: {caption}", ":hidden:", "", *pages, "```\n"])


def secret_lines(root: Path) -> set[str]:
    """The lines of every master's solutions and hidden tests."""
    cells = (cell for path in root.glob("source/*/*.ipynb") for cell in read_notebook(path).cells)
    regions = (region[0] for cell in cells for region in _REGION.finditer(cell.source))
    return {line.strip() for region in regions for line in region.splitlines()[1:-1]}


def without_secrets(page: str, secrets: Collection[str]) -> str:
    """A page whose examples of a master no longer quote a real solution or hidden test."""

    def redacted(region: re.Match[str]) -> str:
        first, *lines, last = region[0].splitlines()
        real = [line.strip() in secrets for line in lines if not _NO_SECRET.match(line.strip())]
        # An invented solution may share a line with a real one, as two all-reduces do.
        if not any(real) or (region[1] == "SOLUTION" and sum(real) < len(real) / 2):
            return region[0]
        return "\n".join([first, first.partition("#")[0] + _LEFT_OUT, last])

    return _REGION.sub(redacted, page)
