"""The whole site in a browser, on a desktop and on a phone."""

from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

from ddplab.quiz.load import load
from tests.browser.test_practice import blank, option, press, widget
from tests.masters.lessons import LESSONS, REPOSITORY

pytestmark = pytest.mark.slow
FIRST = "lessons/01_process_groups.html"


def question_named(page, id):
    return page.get_by_role("region", name=f"Practice question {id},")


def test_every_link_within_the_site_leads_somewhere(site):
    pages = {file: BeautifulSoup(file.read_text(), "html.parser") for file in site.rglob("*.html")}
    ids = {file: {each["id"] for each in page.select("[id]")} for file, page in pages.items()}
    for file, page in pages.items():
        for link in (urlsplit(each["href"]) for each in page.select("a[href]")):
            if not link.scheme:
                target = (file.parent / unquote(link.path)).resolve() if link.path else file
                assert target.is_file(), (file, link)
                assert not link.fragment or link.fragment in ids[target], (file, link)


def test_every_page_fits_a_phone_and_asks_for_nothing_outside(site, visit):
    page = visit(site, "index.html", phone=True)
    for file in sorted(site.rglob("*.html")):
        page.goto(file.relative_to(site).as_posix())
        if file.stem in LESSONS:
            expect(widget(page)).to_have_count(len(load(REPOSITORY / "notebooks" / file.stem)))
        page.evaluate("document.querySelectorAll('details').forEach((fold) => fold.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 375, file.name
        edges = "blanks => blanks.map((blank) => blank.getBoundingClientRect().right)"
        assert max(page.locator(".ddp-q-blank").evaluate_all(edges), default=0) < 375, file.name
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")


def test_the_menu_on_a_phone_leads_to_a_lesson_with_its_formulas(site, visit):
    page = visit(site, "index.html", phone=True)
    page.locator(".mobile-header .nav-overlay-icon").tap()
    page.locator(".sidebar-tree").get_by_role("link", name="10. ").tap()
    expect(page.locator("math[display=block] mfrac").first).to_be_visible()
    expect(page.locator("article")).not_to_contain_text("\\alpha")


@pytest.mark.parametrize("from_disk", [False, True])
def test_search_finds_lessons_and_the_manual(site, visit, from_disk):
    page = visit(site, "index.html", from_disk=from_disk)
    page.get_by_role("textbox", name="Search").fill("DistributedSampler")
    page.keyboard.press("Enter")
    expect(page.locator("#search-results a[href*='docs/']").first).to_be_visible()
    page.locator("#search-results a[href*='lessons/03_samplers']").first.click()
    expect(page.locator("h1")).to_contain_text("3. ")
    if from_disk:  # a browser doesn't let the search read files there, for its excerpts
        visit.faults[:] = [fault for fault in visit.faults if fault != "Failed to fetch"]


def test_an_output_stays_folded_until_the_reader_has_predicted_it(site, visit):
    page = visit(site, FIRST)
    cell = page.locator(".cell", has_text="visitors = []").first
    expect(cell.locator(".cell_output")).to_be_hidden()
    cell.get_by_text("Predict first").click()
    expect(cell.get_by_text("I am rank 2 of 3")).to_be_visible()


def test_a_question_by_drag_click_and_keyboard(site, visit):
    page = visit(site, FIRST)
    question = question_named(page, "backend")
    option(question, '"cuda"').drag_to(blank(question, 1))
    press(question, "Run it")
    expect(question).to_contain_text("Unknown backend type cuda")
    expect(question).to_contain_text("ran on real ranks when the site was built")
    expect(blank(question, 1)).to_have_accessible_name('Blank 1 of 1: "cuda", wrong')

    option(question, '"nccl"').click()
    press(question, "Run it")
    expect(question).to_contain_text("1 of 3 attempts left")

    backend = load(REPOSITORY / "notebooks" / LESSONS[0])["backend"]
    blank(question, 1).focus()
    page.keyboard.press("abcd"[backend.key[0][0]])
    page.keyboard.press("Enter")
    expect(question).to_contain_text("Solved on attempt 3 of 3")
    expect(question).to_contain_text("Worked solution")


def test_a_finger_taps_and_drags(site, visit):
    page = visit(site, FIRST, phone=True)
    question = question_named(page, "backend")
    option(question, '"gloo"').tap()
    question.get_by_role("button", name="Run it").tap()
    expect(question).to_contain_text("Solved on attempt 1 of 3")

    blank(question, 1).evaluate(
        "blank => blank.scrollIntoView({block: 'center', behavior: 'instant'})"
    )
    boxes = (place.bounding_box() for place in (option(question, '"cuda"'), blank(question, 1)))
    start, end = ({"x": box["x"] + 10, "y": box["y"] + 10} for box in boxes)
    screen = page.context.new_cdp_session(page)
    for kind, points in {"touchStart": [start], "touchMove": [end], "touchEnd": []}.items():
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(blank(question, 1)).to_have_accessible_name('Blank 1 of 1: "cuda"')
    assert page.evaluate("document.documentElement.scrollWidth") == 375


@pytest.mark.parametrize("lesson", LESSONS)
def test_every_question_is_solved_by_typing_its_key(site, visit, lesson):
    page = visit(site, f"lessons/{lesson}.html")
    for asked in load(REPOSITORY / "notebooks" / lesson).values():
        question, answer = question_named(page, asked.id), tuple(right[0] for right in asked.key)
        question.focus()
        page.keyboard.type("".join(chr(ord("a") + index) for index in answer) + "\n")
        expect(question).to_contain_text("Solved on attempt 1 of 3")
        runs = len(asked.demos) + bool(asked.experiment(answer))
        expect(question.locator(".ddp-q-run")).to_have_count(runs)
