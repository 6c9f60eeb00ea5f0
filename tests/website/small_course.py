"""A course of one short lesson, in which each secret is a word that occurs nowhere else."""

import copy

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from tests.masters.lessons import REGION
from tests.quiz.samples import write_questions

LESSON = "01_small"
PAGE = f"lessons/{LESSON}.html"
SECRET = "zq"  # every secret word starts so, and the search's stemming leaves that alone
SOLUTION = "def mean():\n    ### BEGIN SOLUTION\n    return zqsolution\n    ### END SOLUTION"
HIDDEN = '### BEGIN HIDDEN TESTS\ncheck("mean", mean, seed=zqseed)\n### END HIDDEN TESTS'
FOLD = "<details><summary><b>Show the {}</b></summary>\n\n{}\n\n</details>\n\nAnd on."
README = f"""\
# Small

| `{LESSON}` | The lesson |
|---|---|

| Page | About |
|---|---|
| [Writing](docs/writing.md) | Masters |
| [Asking](docs/asking.md) | Questions |
"""
WRITING = f"""\
# Writing

See [the master](../source/{LESSON}/{LESSON}.ipynb), [the answers](../answers/{LESSON}.py) and
[the script](../source/{LESSON}/train.py). ![A badge](http://127.0.0.1:9/badge.svg)

```text
{SOLUTION}
{HIDDEN}
```
"""


def code(source, printed="", **marks):
    outputs = [new_output("stream", name="stdout", text=printed)] if printed else []
    return new_code_cell(source, outputs=outputs, metadata={"nbgrader": marks} if marks else {})


def answer(source, printed=""):
    return code(source, printed, solution=True, grade=False)


def graded(source, printed=""):
    return code(source, printed, solution=False, grade=True)


def master_cells(questions):
    return [
        new_markdown_cell("# 1. Small\n\nIt takes $\\alpha / 2$."),
        code("print(bird)", "albatross\n"),
        new_markdown_cell(FOLD.format("answer", "A pelican.")),
        *(code(f'from ddplab.quiz import practice\n\npractice("{id}")') for id in questions),
        answer(SOLUTION, "zqprinted\n"),
        graded('check("mean", mean)', "zqverdict\n"),
        graded(HIDDEN, "zqhidden\n"),
        answer('### BEGIN SOLUTION\n# zqreason\nq_one = "zqkey"\n### END SOLUTION'),
        code("found = []\nif ready(mean=mean):\n    found.append(mean())", "zqfinale\n"),
        new_markdown_cell(FOLD.format("answer", "It prints zqprediction.")),
        code("print(found)", "zqindirect\n"),
        code("print(bird)", "cormorant\n"),
        new_markdown_cell(FOLD.format("solution", "The fault is zqhunt.")),
    ]


def write_course(root, questions=("pick", "hostile")):
    master = new_notebook(cells=master_cells(questions))
    student = copy.deepcopy(master)
    for cell in student.cells:
        cell.source = REGION.sub("# YOUR CODE HERE", cell.source)
        cell.get("outputs", []).clear()
    for step, notebook in {"source": master, "notebooks": student}.items():
        folder = root / step / LESSON
        folder.mkdir(parents=True)
        nbformat.write(notebook, folder / f"{LESSON}.ipynb")
        (write_questions(folder) / "train.py").write_text("print('handed out')\n")
    files = {
        "README.md": README,
        "LICENSE": "Free.",
        "docs/writing.md": WRITING,
        "docs/asking.md": "# Asking\n",
        "docs/added.md": "# Added\n",
        f"answers/{LESSON}.py": "zqlisted = 1\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return root
