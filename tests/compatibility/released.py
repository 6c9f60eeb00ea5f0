"""The files that release 0.1.0 wrote, and ways to drive a course through its public interface.

This folder uses only released names, the two command lines, nbgrader's API and files on disk, so
that no reorganisation has a reason to edit it. `make_fixtures.py` describes the files.
"""

import contextlib
import csv
import html
import json
import re
import shutil
import sqlite3
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import nbformat
from nbgrader.api import Gradebook
from nbgrader.converters import GenerateFeedback
from nbgrader.coursedir import CourseDirectory
from traitlets.config import PyFileConfigLoader
from typer.main import get_command
from typer.testing import CliRunner

from ddpgrade.cli import app as ddpgrade_app
from ddplab.cli import app as ddplab_app

REPOSITORY = Path(__file__).resolve().parents[2]
FIXTURES = Path(__file__).with_name("release_0.1.0")
CONFIG = "nbgrader_config.py"
FIRST = "01_process_groups"
APPS = {"ddplab": ddplab_app, "ddpgrade": ddpgrade_app}
LATE_PENALTY = 'c.LateSubmissionPlugin.penalty_method = "zero"'
# Missing work is worth 0 only once it is due.
after_the_due_date = mock.patch("time.time", datetime(2027, 4, 1, tzinfo=UTC).timestamp)


def load(name):
    return json.loads((FIXTURES / name).read_bytes())


def run(folder, program, *arguments, exit_code=0):
    """Run `ddplab` or `ddpgrade` in a folder, and return what it printed."""
    with contextlib.chdir(folder):
        done = CliRunner().invoke(APPS[program], list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == exit_code, done.output
    return done.output


def command_options():
    return {
        f"{program} {name}": sorted(
            option
            for parameter in command.params
            for option in parameter.opts + parameter.secondary_opts
            if option.startswith("-")
        )
        for program, app in APPS.items()
        for name, command in get_command(app).commands.items()
    }


def make_course(folder, lesson, config, *settings, checkout=REPOSITORY):
    """Give `folder` the checkout's master of one lesson, and `config` with more settings."""
    shutil.copytree(checkout / "source" / lesson, folder / "source" / lesson)
    if not _bubblewrap_works():
        settings += ("c.Sandbox.enabled = False",)
    (folder / CONFIG).write_text(config.read_text() + "".join(f"{line}\n" for line in settings))
    return folder


def _bubblewrap_works():
    command = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    return shutil.which("bwrap") and subprocess.run(command, capture_output=True).returncode == 0


def restore_class(files, folder):
    """The released class, in a clone that now has today's masters."""
    shutil.copytree(files / "class", folder, dirs_exist_ok=True)
    with contextlib.closing(sqlite3.connect(folder / "gradebook.db")) as database:
        database.executescript((FIXTURES / "gradebook.sql").read_text("utf-8"))
    return make_course(folder, FIRST, FIXTURES / CONFIG, LATE_PENALTY)


def nbgrader_config(course):
    config = PyFileConfigLoader(CONFIG, path=str(course)).load_config()
    config.CourseDirectory.root = str(course)
    return config


def grade_id(cell):
    return cell.metadata.get("nbgrader", {}).get("grade_id")


def solve(path, answers):
    """Type the answers into a student notebook's cells."""
    notebook = nbformat.read(path, 4)
    cells = {grade_id(cell): cell for cell in notebook.cells}
    for name, source in answers.items():
        cells[name].source = source
    nbformat.write(notebook, path)


def gradebook(course):
    return Gradebook(f"sqlite:///{course / 'gradebook.db'}", "ddplab")


def auto_scores(course, lesson, student):
    with gradebook(course) as book:
        grades = book.find_submission_notebook(lesson, lesson, student).grades
        return {grade.name: grade.auto_score for grade in grades}


def gradebook_entries(course):
    """What the gradebook holds about the first lesson, apart from the automatic scores."""
    with gradebook(course) as book:
        assignment = book.find_assignment(FIRST)
        submissions = {
            submission.student.id: {
                "timestamp": str(submission.timestamp),
                "late_penalty": submission.late_submission_penalty,
                "manual_scores": {
                    g.name: g.manual_score for g in notebook.grades if g.manual_score is not None
                },
                "comments": {c.name: c.comment for c in notebook.comments if c.comment},
            }
            for submission in assignment.submissions
            for notebook in submission.notebooks
        }
        students = {s.id: [s.first_name, s.last_name, s.email] for s in book.students}
        return {"due": str(assignment.duedate), "students": students, "submissions": submissions}


@after_the_due_date
def exports(course):
    tables = {}
    for layout in ("plain", "canvas", "moodle"):
        # Named, since an LMS gets no lesson before its due date otherwise.
        run(course, "ddpgrade", "export", f"{layout}.csv", f"--format={layout}", "--lesson", FIRST)
        with open(course / f"{layout}.csv", newline="", encoding="utf-8") as file:
            tables[layout] = [",".join(row) for row in csv.reader(file)]
    return tables


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def table_rows(page):
    """The text of each row of data in a page's tables."""
    rows = re.findall(r"<tr.*?</tr>", page, re.DOTALL)
    cells = (re.findall(r"<td.*?</td>", row, re.DOTALL) for row in rows)
    return [" | ".join(filter(None, map(text_of, row))) for row in cells if row]


@after_the_due_date
def report_rows(course):
    run(course, "ddpgrade", "report")
    return table_rows((course / "report.html").read_text("utf-8"))


def generate_feedback(course):
    """As `nbgrader generate_feedback` does: from the stored records, running no notebook."""
    config = nbgrader_config(course)
    directory = CourseDirectory(config=config, assignment_id=FIRST)
    GenerateFeedback(coursedir=directory, config=config).start()


def feedback_page(course, student):
    return (course / "feedback" / student / FIRST / f"{FIRST}.html").read_text("utf-8")


def progress(folder):
    """Each released lesson's counts as `ddplab progress` shows them, and the next task."""
    output = run(folder, "ddplab", "progress")
    rows = re.findall(r"^\W*(\d\d_\w+)(.*)", output, re.MULTILINE)
    counts = {lesson: re.findall(r"\d+ of \d+", rest) for lesson, rest in rows[:12]}
    return {"counts": counts, "next": re.search(r"Next.*`(\w+)`", output)[1]}
