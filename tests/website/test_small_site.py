"""A small course, built whole: what is published, what is refused, and the widget on a page."""

import re

import nbformat
import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

from tests.browser.test_practice import blank, press, widget
from tests.quiz.samples import HOSTILE
from tests.website.small_course import LESSON, PAGE, SECRET, write_course
from tools.website import SiteError
from tools.website.build import build


def secrets_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    pattern = rf"\b{SECRET}[a-z]{{3,}}".encode()
    return {word for file in files for word in re.findall(pattern, file.read_bytes())}


def test_no_file_holds_a_secret_and_demonstrations_keep_their_outputs(small_site):
    assert len(secrets_in(small_site.parent / "course")) == 12
    assert secrets_in(small_site) == set()
    for file in (PAGE, "searchindex.js"):
        text = (small_site / file).read_text()
        assert all(word in text for word in ("albatross", "pelican", "cormor"))
    (download,) = small_site.glob("_downloads/*/*")
    assert download.read_text() == "print('handed out')\n"


def test_the_navigation_follows_the_readme_and_misses_no_page(small_site):
    home = BeautifulSoup((small_site / "index.html").read_text(), "html.parser")
    names = [link.text for link in home.select(".sidebar-tree a")]
    assert names == ["1. Small", "Writing", "Asking", "Added"]
    assert home.select_one("article table a")["href"] == PAGE


def test_attempts_count_as_in_jupyterlab_and_last_through_a_reload(small_site, visit):
    page = visit(small_site, PAGE, from_disk=True)
    question = widget(page).first
    expect(page.locator(".ddp-q-static:visible")).to_have_count(0)

    def choose(text, status):
        question.get_by_role("radio", name=text).click()
        press(question, "Check")
        expect(question.locator(".ddp-q-status")).to_have_text(status)

    choose("First", "2 of 3 attempts left")
    expect(question).to_contain_text("Three too early.")
    choose("First", "2 of 3 attempts left")
    choose("Second", "1 of 3 attempts left")
    page.reload()
    expect(question).to_contain_text("Two too early.")
    expect(question).not_to_contain_text("Worked solution")
    choose("Third", "No attempts left")
    expect(question).to_contain_text("The fourth.")
    choose("Fourth", "No attempts left")
    press(question, "Start over")
    expect(question).to_contain_text("3 of 3 attempts left")
    press(question, "Undo start over")
    expect(question).to_contain_text("No attempts left")
    press(question, "Start over")
    choose("Fourth", "Solved on attempt 1 of 3")
    choose("First", "Solved on attempt 1 of 3")

    hostile = widget(page).last
    hostile.get_by_role("button", name="Option A").drag_to(blank(hostile, 1))
    press(hostile, "Run it")
    expect(hostile.locator(".ddp-q-output")).to_contain_text(f"[rank 1] {HOSTILE}")
    assert page.evaluate("window.broken") is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "says"),
    [
        (f'localStorage["ddplab-practice/{LESSON}/pick"] = \'{{"tried": 7}}\'', "Right."),
        ("Storage.prototype.setItem = () => { throw new Error() }", "lasts until you leave"),
    ],
)
def test_questions_work_if_storage_is_damaged_or_refused(small_site, visit, script, says):
    page = visit(small_site, PAGE)
    page.add_init_script(script)
    page.reload()
    question = widget(page).first
    for text in ("First", "Fourth"):
        question.get_by_role("radio", name=text).click()
        press(question, "Check")
    expect(question).to_contain_text("Solved on attempt 2 of 3")
    expect(question).to_contain_text(says)


@pytest.mark.slow
def test_without_scripts_a_question_can_be_read(small_site, visit):
    page = visit(small_site, PAGE, java_script_enabled=False)
    expect(page.get_by_text("Which is the last?")).to_be_visible()


@pytest.mark.slow
def test_a_request_that_leaves_the_site_is_noticed(small_site, visit):
    page = visit(small_site, "docs/writing.html")
    assert visit.faults == []
    page.evaluate("fetch('/elsewhere.js').catch(() => {})")
    assert visit.faults.pop().endswith("/elsewhere.js")


def test_it_refuses_an_unknown_lesson_a_folder_in_use_and_a_stale_student_version(tmp_path):
    root = write_course(tmp_path / "course")
    with pytest.raises(SiteError, match=f"no lesson 02_none. There are: {LESSON}"):
        build(root, tmp_path / "site", ["02_none"], tmp_path / "cache")
    for place in (root, root / "README.md"):
        with pytest.raises(SiteError, match="something other than a built site"):
            build(root, place, [], tmp_path / "cache")

    path = root / "source" / LESSON / f"{LESSON}.ipynb"
    master = nbformat.read(path, 4)
    master.cells[1].source = "print(fish)"
    nbformat.write(master, path)
    with pytest.raises(SiteError, match=f"make refresh LESSON={LESSON}"):
        build(root, tmp_path / "site", [], tmp_path / "cache")


@pytest.mark.slow
def test_a_new_site_replaces_the_last_unless_it_fails(tmp_path):
    root, site = write_course(tmp_path / "course", questions=()), tmp_path / "site"
    build(root, site, [], tmp_path / "cache")
    (root / "docs" / "added.md").write_text("# Added\n\n[Gone](asking.md#nowhere)\n")
    with pytest.raises(SiteError, match=r"docs/added\.md.*nowhere"):
        build(root, site, [], tmp_path / "cache")
    assert (site / "docs" / "added.html").exists()

    (root / "docs" / "added.md").unlink()
    build(root, site, [LESSON], tmp_path / "cache")
    assert not (site / "docs" / "added.html").exists()
