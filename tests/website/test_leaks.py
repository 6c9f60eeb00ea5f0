"""Every file of the built site is searched for what only the masters should hold.

What counts as a secret is worked out here, and not by the code that builds the site.
"""

import base64
import json
import re
import shutil
from html import escape

import pytest
from bs4 import BeautifulSoup

from tests.masters.lessons import LESSONS, REGION, REPOSITORY, code_cells, leaked, master, readable

pytestmark = pytest.mark.slow
LONG = 30  # letters and digits; a shorter line, such as `loss.backward()`, is no secret
FOLD = r"(?s)<summary><b>Show the {}</b></summary>(.*?)</details>"


def letters(text):
    """What is left of a text whatever its markup and its wrapping."""
    return re.sub(r"[\W_]+", "", text)


def long_lines(text):
    return {line for line in map(letters, text.splitlines()) if len(line) >= LONG}


def strings(data):
    if isinstance(data, str):
        return [data]
    parts = data.values() if isinstance(data, dict) else data if isinstance(data, list) else []
    return [text for part in parts for text in strings(part)]


def text_of(file):
    """A file as it is stored, and a page also as it reads, with its questions' data."""
    raw = file.read_text(errors="replace")
    if file.suffix != ".html":
        return raw
    page = BeautifulSoup(raw, "html.parser")
    data = [json.loads(script.string) for script in page.select("script[type='application/json']")]
    inside = BeautifulSoup("\n".join(strings(data)), "html.parser")
    return "\n".join([raw, page.get_text(), inside.get_text()])


def words_of(output):
    """An output as a page would show it."""
    data = output.get("data", {})
    if "text/html" in data:
        return BeautifulSoup(data["text/html"], "html.parser").get_text()
    return "" if "image/png" in data else output.get("text") or data["text/plain"]


def printed(cell):
    return "\n".join(map(words_of, cell.outputs))


def is_finale(cell):
    return cell.cell_type == "code" and re.search(r"ready\(|if all_pass", cell.source)


def secrets():
    """The masters' secret lines by what they are, and the finales' pictures."""
    handed_out = [file for file in REPOSITORY.glob("notebooks/*/*") if file.is_file()]
    public = [readable(file.name, file.read_bytes()) for file in handed_out]
    private, folds, pictures = {}, {}, set()
    for lesson in LESSONS:
        cells = master(lesson).cells
        for before, cell in zip([cells[0], *cells], cells, strict=False):
            for kind, body in REGION.findall(cell.source):
                private |= dict.fromkeys(long_lines(body), kind.lower())
            if is_finale(cell):
                whole = {letters(words_of(output)) for output in cell.outputs}
                private |= dict.fromkeys(long_lines(printed(cell)) | whole, "finale's output")
                images = (output.get("data", {}).get("image/png") for output in cell.outputs)
                pictures |= {base64.b64decode(image) for image in images if image}
            elif cell.cell_type == "code" and "nbgrader" not in cell.metadata:
                public.append(printed(cell))
            kind = "(?:answer|solution)" if is_finale(before) else "solution"
            for fold in re.findall(FOLD.format(kind), cell.source):
                folds |= dict.fromkeys(long_lines(fold), "folded answer")
    known = letters("".join(public))
    return {line: kind for line, kind in private.items() if line not in known} | folds, pictures


def leaks(site):
    lines, pictures = secrets()
    masters = list(map(master, LESSONS))
    found = set()
    for file in (file for file in site.rglob("*") if file.is_file()):
        name = file.relative_to(site).as_posix()
        if file.read_bytes() in pictures:
            found.add((name, "finale's picture", ""))
        if file.suffix in (".ipynb", ".toml", ".doctree", ".pickle") or "_sources" in name:
            found.add((name, "source file", ""))
        if file.suffix == ".png":
            continue
        text = text_of(file)
        found |= {(name, "whole cell", cell) for nb in masters for cell in leaked(nb, text)}
        found |= {(name, "path", path) for path in [str(REPOSITORY)] if f"{path}/" in text}
        squeezed = letters(text)
        shown = {line for line in lines if line in squeezed}
        # An example in the manual may happen to share one line with a solution.
        if not (name.startswith("docs/") and [lines[line] for line in shown] == ["solution"]):
            found |= {(name, lines[line], line) for line in shown}
    return found


def test_the_site_holds_no_solution_hidden_test_key_or_finales_answer(site):
    assert sorted(page.stem for page in site.glob("lessons/*.html")) == LESSONS
    assert sorted(leaks(site)) == []


def test_each_kind_of_leak_would_be_found(tmp_path):
    notebook = master("09_build_ddp")
    finale = next(cell for cell in notebook.cells if is_finale(cell) and cell.outputs[1:])
    solution = next(cell for cell in notebook.cells if "BEGIN SOLUTION" in cell.source)
    planted = {
        "solution": solution.source,
        "hidden": next(cell.source for cell in notebook.cells if "seed=" in cell.source[-90:]),
        "key": next(cell.source for cell in notebook.cells if ", key=" in cell.source[-90:]),
        "output": printed(finale),
        "fold": notebook.cells[notebook.cells.index(finale) + 1].source,
    }
    for name, text in planted.items():
        highlighted = re.sub(r"(?<![&#\w])\w+", r"<span>\g<0></span>", escape(text))
        (tmp_path / f"{name}.html").write_text(f"<pre>{highlighted}</pre>")
    (tmp_path / "a.png").write_bytes(base64.b64decode(finale.outputs[-1].data["image/png"]))
    shutil.copy(REPOSITORY / "notebooks" / LESSONS[0] / "questions.toml", tmp_path)

    assert {(name, kind) for name, kind, _ in leaks(tmp_path)} >= {
        ("solution.html", "solution"),
        ("solution.html", "whole cell"),
        ("hidden.html", "whole cell"),
        ("key.html", "whole cell"),
        ("output.html", "finale's output"),
        ("fold.html", "folded answer"),
        ("a.png", "finale's picture"),
        ("questions.toml", "source file"),
    }


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_demonstrations_above_the_first_finale_keep_their_outputs(site, lesson):
    cells = code_cells(master(lesson))
    above = cells[: cells.index(next(filter(is_finale, cells)))]
    shown = [c for c in above if "nbgrader" not in c.metadata and "practice(" not in c.source]
    page = letters(text_of(site / "lessons" / f"{lesson}.html"))
    pictures = {file.read_bytes() for file in site.glob("_images/*")}
    assert any(cell.outputs for cell in shown)
    for output in (output for cell in shown for output in cell.outputs):
        if image := output.get("data", {}).get("image/png"):
            assert base64.b64decode(image) in pictures
        else:
            assert letters(words_of(output)) in page
