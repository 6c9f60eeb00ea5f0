"""The instructor's guide as it is clicked: Formgrader, and a student's Assignment List."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest
from nbgrader.utils import get_username
from playwright.sync_api import expect

from tests.browser.chromium import chromium
from tests.browser.lab import PATIENCE, serving
from tests.classroom.rosters import CANVAS, enrol, zipped
from tests.classroom.tiny_course import (
    HIDDEN_VALUE,
    LESSON,
    RIGHT,
    answer,
    ddpgrade,
    exported,
    tiny_course,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def browser():
    with chromium() as started:
        yield started


@contextlib.contextmanager
def jupyterlab(browser, home, settings):
    """A server as JupyterHub starts one: outside the course, with only its user's settings."""
    (home / ".jupyter").mkdir(parents=True)
    (home / ".jupyter" / "nbgrader_config.py").write_text(settings)
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(home), pytest.MonkeyPatch.context() as patch:
            patch.setenv("JUPYTER_CONFIG_DIR", str(home / ".jupyter"))
            patch.setenv("JUPYTER_DATA_DIR", str(home / "data"))
            lab = stack.enter_context(serving(home, browser, plain=True))
        context = stack.enter_context(browser.new_context(viewport={"width": 1400, "height": 900}))
        context.set_default_timeout(PATIENCE * 1000)
        context.route(lambda url: not url.startswith(lab.url), lambda route: route.abort())
        page = context.new_page()
        page.goto(f"{lab.url}lab?token={lab.token}")
        expect(page.locator(".jp-Launcher")).to_be_visible()
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        yield lab, page


def open_from_menu(page, item):
    page.get_by_role("menuitem", name="Nbgrader").click()
    page.get_by_role("menuitem", name=item).click()


def test_from_release_to_feedback_by_clicks(browser, tmp_path, monkeypatch):
    clone, course = tiny_course(tmp_path / "clone"), tmp_path / "instructor" / "root" / "course"
    (tmp_path / "exchange").mkdir()
    everyones = (
        "c = get_config()\n"
        'c.CourseDirectory.course_id = "ddplab"\n'
        f"c.Exchange.root = {str(tmp_path / 'exchange')!r}\n"
    )
    instructors = everyones + (
        f"c.CourseDirectory.root = {str(course)!r}\n"
        f"load_subconfig('nbgrader_config.py', path={str(clone)!r})\n"
    )
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(tmp_path / "instructor" / ".jupyter"))
    me = get_username()

    with (
        jupyterlab(browser, tmp_path / "instructor", instructors) as (staff, instructor),
        jupyterlab(browser, tmp_path / "student", everyones) as (_, student),
    ):
        shutil.copytree(clone, course)
        assert ddpgrade(course, "release").exit_code == 0
        open_from_menu(instructor, "Formgrader")
        formgrader = instructor.frame_locator("iframe")
        formgrader.locator("td.release a").click()
        expect(formgrader.locator("td.status")).to_have_text("released")

        open_from_menu(student, "Assignment List")
        student.get_by_role("button", name="Fetch", exact=True).click()
        submit = student.get_by_role("button", name="Submit", exact=True)
        expect(submit).to_be_visible()
        answer(tmp_path / "student" / LESSON / f"{LESSON}.ipynb", {"double": RIGHT["double"]})
        submit.click()
        fetch_feedback = student.get_by_role("button", name="Fetch Feedback")
        expect(fetch_feedback).to_be_visible()

        assert ddpgrade(course, "collect", LESSON).exit_code == 0
        assert ddpgrade(course, "grade", LESSON).exit_code == 0
        assert exported(course) == {(me, LESSON): ("5", "6.5", "graded")}

        instructor.goto(f"{staff.url}formgrader/gradebook/{LESSON}/{LESSON}")
        instructor.get_by_role("link", name="Submission #1").click()
        score = instructor.locator("input#q_fruit_test")
        expect(score).to_have_attribute("placeholder", "0")
        with instructor.expect_response(lambda response: response.request.method == "PUT"):
            score.fill("1")
            score.blur()
        assert ddpgrade(course, "grade", LESSON).exit_code == 0
        assert exported(course) == {(me, LESSON): ("6", "6.5", "graded")}

        instructor.goto(f"{staff.url}formgrader/manage_assignments")
        instructor.locator("td.release-feedback a").click()
        expect(instructor.locator("#success-modal")).to_be_visible()
        fetch_feedback.click()
        expect(student.get_by_text("view feedback")).to_be_visible()

    (fetched,) = tmp_path.glob(f"student/{LESSON}/feedback/*/{LESSON}.html")
    page = browser.new_page()
    page.goto(fetched.as_uri())
    expect(page.locator("body")).to_contain_text(re.compile(r"\b6(\.0)? (/|of) 6\.5"))
    assert HIDDEN_VALUE not in page.content()


def test_a_term_with_a_manual_grade_an_extension_and_a_resubmission(browser, tmp_path):
    clone, course = tiny_course(tmp_path / "clone"), tmp_path / "instructor" / "root" / "course"
    (tmp_path / "exchange").mkdir()
    settings = (
        "c = get_config()\n"
        f"c.Exchange.root = {str(tmp_path / 'exchange')!r}\n"
        f"c.CourseDirectory.root = {str(course)!r}\n"
        f"load_subconfig('nbgrader_config.py', path={str(clone)!r})\n"
    )

    def run(*arguments):
        done = ddpgrade(course, *arguments)
        assert done.exit_code == 0, done.output
        return done.stdout

    def hand_in_to_canvas(attachment, double, time):
        notebook = shutil.copy(course / "notebooks" / LESSON / f"{LESSON}.ipynb", tmp_path)
        answer(Path(notebook), RIGHT | {"double": double})
        name = f"01student_LATE_101_{attachment}_{LESSON}.ipynb"
        zipped(course / "submissions.zip", {name: Path(notebook).read_bytes()})
        (course / "times.csv").write_text(f"student_id,submitted_at\nstudent01,{time}\n")
        run("collect", LESSON, "submissions.zip", "--times", "times.csv")
        return run("grade", LESSON)

    def expect_in_formgrader(score):
        page.goto(f"{lab.url}formgrader/manage_submissions/{LESSON}")
        expect(page.locator("td.score")).to_have_text(f"{score} / 6.5")

    def open_submission():
        page.goto(f"{lab.url}formgrader/gradebook/{LESSON}/{LESSON}")
        page.get_by_role("link", name="Submission #1").click()
        expect(page.locator("input#q_fruit_test")).to_have_attribute("placeholder", "1.5")

    def read(file, picture):
        reader.goto((course / file).as_uri())
        for folded in reader.locator("summary").all():
            folded.click()
        reader.screenshot(path=tmp_path / picture, full_page=True)
        return reader.locator("body")

    feedback, reader = f"feedback/student01/{LESSON}/{LESSON}.html", browser.new_page()
    with jupyterlab(browser, tmp_path / "instructor", settings) as (lab, page):
        shutil.copytree(clone, course)
        (course / "term.toml").write_text(
            'timezone = "Europe/Berlin"\nout_of = 100\n[late]\npercent_per_day = 20\n'
        )
        run("release")
        assert enrol(course, CANVAS).exit_code == 0
        run("due", LESSON, "2024-03-14 23:59")
        lines = hand_in_to_canvas(9001, "def double(x):\n    return 4", "2024-03-15 09:30")
        assert "is due 2024-03-14 23:59 Europe/Berlin" in lines
        expect_in_formgrader(2.2)  # 3.5, less a fifth of 6.5

        open_submission()
        for box, text in {"#double_hidden": "1", "#double-comment": "Only for x < 3."}.items():
            with page.expect_response(lambda response: response.request.method == "PUT"):
                page.locator(box).fill(text)
                page.locator(box).blur()
        expect_in_formgrader(3.2)
        page.screenshot(path=tmp_path / "submissions.png")
        page.locator("td.generate-feedback a").click()
        expect(page.locator("#success-modal")).to_be_visible()
        late = read(feedback, "late.png")
        for text in ("Score: 49.23 / 100", "9 hours 31 minutes late", "Comment: Only for x < 3."):
            expect(late).to_contain_text(text)

        run("due", LESSON, "2024-03-17 23:59", "--student", "student01")
        expect_in_formgrader(4.5)
        assert "set aside" in hand_in_to_canvas(9002, RIGHT["double"], "2024-03-17 18:00")
        expect_in_formgrader(6.5)
        open_submission()
        expect(page.locator("#double_hidden")).to_have_value("")
        earlier = re.compile("1 for double_hidden.*Only for x < 3")
        expect(page.locator("#double-comment")).to_have_attribute("placeholder", earlier)
        page.screenshot(path=tmp_path / "resubmission.png", full_page=True)

    final = read(feedback, "feedback.png")
    expect(final).to_contain_text("Score: 100 / 100")
    expect(final).to_contain_text("with your extension. Handed in 2024-03-17 18:00")
    expect(final).not_to_contain_text("Only for")
    run("report")
    report = read("report.html", "report.png")
    expect(report).to_contain_text("1 graded, 0 not graded, 1 missing")
    expect(report).to_contain_text(earlier)
    assert exported(course) == {
        ("student01", LESSON): ("100", "100", "graded"),
        ("student02", LESSON): ("0", "100", "missing"),
    }
