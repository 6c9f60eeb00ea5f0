"""Upgrades, fresh copies and the welcome notebook."""

import re
import shutil

import nbformat
import pytest
from typer.testing import CliRunner

from ddplab import cli
from ddplab.course import COPIED_FILE, copying
from tests.classroom.tiny_course import snapshot
from tests.masters.lessons import LESSONS, REPOSITORY


def write(course, name, text):
    (course / name).mkdir(parents=True, exist_ok=True)
    cells = [nbformat.v4.new_markdown_cell(f"# About {name}"), nbformat.v4.new_code_cell(text)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), course / name / f"{name}.ipynb")


def ddplab(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)


def kept(mine):
    return dict(re.findall(r"Kept (\w+): (.*)", ddplab("start", mine, "--no-lab").stdout))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    folder = tmp_path / "installed"
    for name in ("01_a", "02_b", "03_c", "04_d"):
        write(folder, name, "old")
    monkeypatch.setattr(cli, "lessons_folder", lambda: folder)
    return folder


@pytest.fixture
def mine(installed, tmp_path):
    assert kept(tmp_path / "mine") == {}
    return tmp_path / "mine"


def test_an_upgrade_adds_lessons_and_tells_whose_each_difference_is(installed, mine):
    ran = nbformat.read(mine / "01_a/01_a.ipynb", 4)
    ran.cells[1].execution_count = 1
    nbformat.write(ran, mine / "01_a/01_a.ipynb")
    for name in ("02_b", "04_d"):
        write(mine, name, "my answer")
    for name in ("03_c", "04_d", "05_e"):
        write(installed, name, "new")
    before = snapshot(mine)

    for _ in range(2):  # it goes on saying so
        assert kept(mine) == {
            "02_b": "it has your edits.",
            "03_c": "a new version is installed. You haven't edited yours.",
            "04_d": "a new version is installed, and yours has your edits.",
        }
    after = snapshot(mine)
    changed = {name.name for name in before if before[name] != after[name]}
    assert changed == {COPIED_FILE, "Welcome.ipynb"}  # whose map has the new lesson
    assert (mine / "05_e/05_e.ipynb").exists()


@pytest.mark.parametrize(("record", "replaced"), [("{", True), ('{"version": 2}', False)])
def test_without_a_usable_record_it_does_not_guess(mine, record, replaced):
    (mine / COPIED_FILE).write_text(record)
    write(mine, "02_b", "my answer")
    assert kept(mine) == {
        "02_b": "it differs from the installed version, by your edits or by an upgrade."
    }
    assert ((mine / COPIED_FILE).read_text() != record) == replaced


def test_every_fresh_copy_keeps_the_whole_old_folder(installed, mine):
    write(installed, "02_b", "new")
    for number, name in enumerate(["2", "02", "02_b/"], 1):
        (mine / "02_b/notes.txt").write_text(name)
        old = snapshot(mine / "02_b")
        assert f"02_b-old-{number}" in ddplab("fresh", name, mine).stdout
        assert snapshot(mine / f"02_b-old-{number}") == old
        assert snapshot(mine / "02_b") == snapshot(installed / "02_b")
    write(mine, "02_b", "my answer")
    assert kept(mine) == {"02_b": "it has your edits."}


def test_a_fresh_copy_that_cannot_be_made_changes_nothing(mine, monkeypatch):
    def full(path, content):
        raise OSError(28, "No space left on device")

    before = snapshot(mine)
    assert "Choose from: 01_a, 02_b" in ddplab("fresh", "9", mine).stderr
    monkeypatch.setattr(copying, "_create", full)
    assert "No space left" in ddplab("fresh", "1", mine).stderr
    assert snapshot(mine) == before


def test_a_master_is_never_replaced_by_a_fresh_copy(installed, tmp_path):
    shutil.copy(REPOSITORY / "nbgrader_config.py", tmp_path)
    write(tmp_path / "source", "01_a", "the solution")
    assert "not a student's" in ddplab("fresh", "1", tmp_path / "source").stderr
    assert "the solution" in (tmp_path / "source/01_a/01_a.ipynb").read_text()


def test_start_renews_the_map_in_welcome_and_nothing_that_the_student_wrote(installed, mine):
    path = mine / "Welcome.ipynb"
    edited = nbformat.read(path, 4)
    edited.cells.append(nbformat.v4.new_markdown_cell("Mes idées"))
    nbformat.write(edited, path)
    write(installed, "05_e", "new")
    assert kept(mine) == {"welcome": "it has your edits."}

    cells = nbformat.read(path, 4).cells
    assert [cell.source for cell in cells] == [cell.source for cell in edited.cells]
    assert "About 05_e" in path.read_text()
    ddplab("fresh", "welcome", mine)
    assert "About 05_e" in path.read_text() and "Mes id" not in path.read_text()
    assert "Mes id" in (mine / "Welcome-old-1.ipynb").read_text()

    path.write_text("{")
    assert kept(mine) == {"welcome": "it has your edits."} and path.read_text() == "{"


def test_the_welcome_notebook_runs_and_describes_every_lesson(course, kernel):
    notebook = nbformat.read(course / "Welcome.ipynb", 4)
    nbformat.validate(notebook)
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    launched, progress, magic = (kernel.run(source) for source in code)
    assert launched.text.count("the sum is 6") == 3
    assert magic.text.count("the largest is 10") == 2
    assert "Next: exercise" in progress.text
    page = progress.of("display_data")[0]["data"]["text/html"]
    links = re.findall(r'href="\.\./(\S+)">[^<]+</a></b><div[^>]*>\w', page)
    assert links == [f"{name}/{name}.ipynb" for name in LESSONS]
    assert "More lessons" not in page
