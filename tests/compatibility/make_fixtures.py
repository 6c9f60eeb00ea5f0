"""Write the fixtures of this folder by running a release of ddplab.

Check out the release, install it, and run this with its Python from the top of the repository:

    git worktree add ../release 5541008
    make -C ../release .venv/dev.stamp
    ../release/.venv/bin/python -m tests.compatibility.make_fixtures ../release

Never run it with newer code to make a test pass: students and instructors hold these very files.
For a later release, point `released.FIXTURES` at a new folder. It writes:

    nbgrader_config.py   the release's own
    answers.json         the answer cells of each master
    gradebook.sql        a dump of the class's gradebook
    expected.json        what the release showed for all of this. `points` are the masters' points,
                         which the release's own tests prove that these answers earn
    files.tar.xz
        notebooks/       the student notebooks, with the files beside them
        student/         a folder from `ddplab start`, part of the way through the first lesson
        uploads/         two downloads of submissions, `first` and `second`
        class/           submitted/ and autograded/, without the cells' outputs

In the class, ada solved everything but was late. ben replaced his submission with a renamed, partly
wrong one, and has a manual grade and a comment. cy's file is damaged, and dee handed in nothing.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import sqlite3
import sys
import tarfile
import tempfile
from datetime import datetime
from pathlib import Path

import nbformat
from jupyter_client.manager import run_kernel
from nbgrader.utils import is_grade, is_solution

import ddplab
from ddplab.course import activate
from ddplab.quiz import question_ids
from tests.compatibility import released
from tests.compatibility.released import CONFIG, FIRST, FIXTURES, grade_id, run, solve

NOTEBOOK = f"{FIRST}.ipynb"
ROSTER = """\
id,first_name,last_name,email
ada,Ada,Lovelace,ada@example.org
ben,Ben,Müller,ben@example.org
cy,Cy,Young,cy@example.org
dee,Dee,Dee,dee@example.org
"""
MEAN_OF_MEANS = """\
def global_mean(values):
    mean = values.mean()
    dist.all_reduce(mean)
    return mean.item() / dist.get_world_size()
"""
# Right on the visible test's ranks, and wrong on the hidden test's.
BEST_OF_FOUR = """\
def best_rank(score):
    own = torch.tensor([score], dtype=torch.float64)
    scores = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(scores, own)
    return torch.cat(scores)[:4].argmax().item()
"""
STUDENTS_CELLS = [
    "import os, torch, torch.distributed as dist",
    "from ddpgrade import check, check_answer\nfrom ddplab.quiz import practice",
    "check('find_place', find_place)",
    "check('global_mean', global_mean)",
    "check_answer('q_local_rank', q_local_rank, among=int)",
    "practice('what_ddp_is_for', 'A')\npractice('what_ddp_is_for', 'C')",
    "practice('two_machines', 'A')",
]


def main(checkout, work):
    assert Path(ddplab.__file__).is_relative_to(checkout), "Use the release's own Python."
    for variable in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        os.environ[variable] = str(work / variable.lower())
    activate()
    FIXTURES.mkdir(exist_ok=True)
    shutil.copy(checkout / CONFIG, FIXTURES)
    files = work / "files"
    shutil.copytree(checkout / "notebooks", files / "notebooks")

    masters = {p.stem: nbformat.read(p, 4) for p in sorted(checkout.glob("source/*/*.ipynb"))}
    answers = {
        lesson: {grade_id(cell): cell.source for cell in master.cells if is_solution(cell)}
        for lesson, master in masters.items()
    }
    expected = {
        "names": documented_names(checkout),
        "commands": released.command_options(),
        "points": {
            lesson: {grade_id(c): c.metadata.nbgrader.points for c in master.cells if is_grade(c)}
            for lesson, master in masters.items()
        },
        "questions": {name: list(question_ids(files / "notebooks" / name)) for name in masters},
        "student": make_student(files / "student", answers[FIRST]),
        "class": make_class(checkout, work / "course", files, answers[FIRST]),
    }
    for name, content in (("answers.json", answers), ("expected.json", expected)):
        (FIXTURES / name).write_text(json.dumps(content, indent=1) + "\n")
    pack(files, private=[str(checkout), str(work), sys.prefix, socket.gethostname()])


def documented_names(checkout):
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    names = set(re.findall(r"\bddp(?:lab|grade)(?:\.\w+)+", text))
    # docs/api.md gives these two without their module.
    return sorted(names | {"ddplab.torchrun.TorchrunError", "ddplab.torchrun.TorchrunTimeout"})


def make_student(folder, right):
    run(folder.parent, "ddplab", "start", folder, "--no-lab")
    answers = {name: right[name] for name in ("find_place", "q_local_rank")}
    answers["global_mean"] = MEAN_OF_MEANS
    solve(folder / FIRST / NOTEBOOK, answers)
    with run_kernel(cwd=folder / FIRST) as kernel:
        for code in [*answers.values(), *STUDENTS_CELLS]:
            # Progress is saved only for a front end that takes input, as JupyterLab does.
            reply = kernel.execute_interactive(code, allow_stdin=True, output_hook=lambda _: None)
            assert reply["content"].get("ename") in (None, "CheckFailed"), reply["content"]
    saved = json.loads((folder / FIRST / "ddplab-progress.json").read_bytes())["sections"]
    demos = saved["questions"]["what_ddp_is_for"]["demos"]
    return {"progress": released.progress(folder), "demos": [demo["output"] for demo in demos]}


def make_uploads(files, right):
    def upload(download, student, answers, name=NOTEBOOK):
        folder = files / "uploads" / download / student
        folder.mkdir(parents=True)
        solve(shutil.copy(files / "notebooks" / FIRST / NOTEBOOK, folder / name), answers)
        return folder

    ada = upload("first", "ada", right)
    (ada / "timestamp.txt").write_text("2027-03-15 08:00:00 UTC")
    upload("first", "ben", {"find_place": right["find_place"]})
    damaged = upload("first", "cy", {}) / NOTEBOOK
    damaged.write_bytes(damaged.read_bytes()[:500])
    partly = {name: right[name] for name in ("find_place", "q_local_rank")} | {
        "global_mean": MEAN_OF_MEANS,
        "best_rank": BEST_OF_FOUR,
        "q_swapped_order": 'q_swapped_order = "a"',
    }
    upload("second", "ben", partly, "homework.ipynb")


def make_class(checkout, course, files, right):
    released.make_course(course, FIRST, checkout / CONFIG, released.LATE_PENALTY, checkout=checkout)
    (course / "roster.csv").write_text(ROSTER, encoding="utf-8")
    run(course, "ddpgrade", "release")
    run(course, "ddpgrade", "roster", "roster.csv")
    with released.gradebook(course) as book:
        book.update_or_create_assignment(FIRST, duedate=datetime(2027, 3, 14, 23, 59))
    make_uploads(files, right)
    for download in ("first", "second"):
        run(course, "ddpgrade", "collect", FIRST, files / "uploads" / download)
    run(course, "ddpgrade", "grade", FIRST, "--jobs=1", exit_code=1)
    with released.gradebook(course) as book:
        book.find_grade("global_mean_visible", FIRST, FIRST, "ben").manual_score = 0.5
        book.find_comment("global_mean", FIRST, FIRST, "ben").manual_comment = "Weigh each mean."
        book.db.commit()
    run(course, "ddpgrade", "grade", FIRST, "--jobs=1", exit_code=1)

    expected = {
        "auto_scores": {name: released.auto_scores(course, FIRST, name) for name in ("ada", "ben")},
        "gradebook": released.gradebook_entries(course),
        "exports": released.exports(course),
        "report": released.report_rows(course),
        "feedback": {name: feedback(course, name) for name in ("ada", "ben")},
    }
    with contextlib.closing(sqlite3.connect(course / "gradebook.db")) as database:
        (FIXTURES / "gradebook.sql").write_text("\n".join(database.iterdump()) + "\n", "utf-8")
    for step in ("submitted", "autograded"):
        shutil.copytree(course / step, files / "class" / step)
    for path in files.glob("class/autograded/*/*/*.ipynb"):
        notebook = nbformat.read(path, 4)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.update(outputs=[], execution_count=None)
        nbformat.write(notebook, path)
    return expected


def feedback(course, student):
    """A feedback page's table, and its score, notes, diagnoses and comments."""
    page = released.feedback_page(course, student)
    parts = r"Score: ([^<]*)|<li>(.*?)</li>|<pre>(.*?)</pre>|Comment:</strong>(.*?)</div>"
    passages = [released.text_of("".join(found)) for found in re.findall(parts, page, re.DOTALL)]
    return {"rows": released.table_rows(page), "passages": passages}


def pack(files, private):
    """Archive the files without owners or times. None may name this machine or its folders."""
    pattern = "|".join(rf"(?<![a-z]){re.escape(word)}\b" for word in private)
    paths = sorted(p for p in files.rglob("*") if p.is_file() and not p.name.endswith(".lock"))
    for path in [*paths, *FIXTURES.glob("*.json"), FIXTURES / "gradebook.sql"]:
        found = re.search(pattern, path.read_text("utf-8"))
        assert not found, f"{path} holds {found[0]}."
    with tarfile.open(FIXTURES / "files.tar.xz", "w:xz") as archive:
        for path in paths:
            entry = tarfile.TarInfo(path.relative_to(files).as_posix())
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(entry, content)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), Path(scratch))
