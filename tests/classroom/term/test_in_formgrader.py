"""Formgrader shows the due date in force, and a date that is typed there is the true one."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.classroom.test_in_browser import browser, jupyterlab  # noqa: F401
from tests.classroom.tiny_course import LESSON, ddpgrade, ready_course

pytestmark = pytest.mark.slow


def test_a_date_goes_from_the_file_to_formgrader_and_back(browser, tmp_path):  # noqa: F811
    clone, course = ready_course(tmp_path / "clone"), tmp_path / "home" / "root" / "course"
    settings = (
        f"c = get_config()\nc.CourseDirectory.root = {str(course)!r}\n"
        f"c.Exchange.root = {str(tmp_path)!r}\n"
        f"load_subconfig('nbgrader_config.py', path={str(clone)!r})\n"
    )
    with jupyterlab(browser, tmp_path / "home", settings) as (lab, page):
        shutil.copytree(clone, course)
        (course / "term.toml").write_text(
            f'timezone = "Europe/Berlin"\nlessons.{LESSON}.due = "2027-03-14 23:59"\n'
        )
        page.goto(f"{lab.url}formgrader/manage_assignments")
        expect(page.locator("td.duedate")).to_have_text("2027-03-14 23:59 Europe/Berlin")

        for zone, shown in [(None, "2027-07-01 12:00"), ("-0500", "2027-07-01 19:00")]:
            page.locator("td.edit a").click()
            page.locator("input.modal-duedate").fill("2027-07-01T12:00")
            if zone:
                page.locator("input.modal-timezone").fill(zone)
            page.get_by_role("button", name="Save").click()
            expect(page.locator("td.duedate")).to_have_text(f"{shown} Europe/Berlin")
            assert shown in (course / "term.toml").read_text()
            page.reload()

        page.locator("td.edit a").click()
        page.locator("input.modal-timezone").fill("Europe/Berln")
        page.get_by_role("button", name="Save").click()
        expect(page.locator("td.duedate")).to_contain_text("Did you mean Europe/Berlin?")
    assert "is due 2027-07-01 19:00 Europe/Berlin" in ddpgrade(course, "due").stdout
