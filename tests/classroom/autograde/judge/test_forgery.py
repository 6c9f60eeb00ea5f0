"""Submissions with no real answer earn nothing and learn nothing, whatever they patch."""

import html
import re
import subprocess

import pytest

from ddpgrade.classroom.autograde import execute, scoring
from tests.classroom.autograde.needs import needs_bubblewrap
from tests.classroom.autograde.real_check import KEY, MASTER, MEAN, RIGHT, SEED, mean_after
from tests.classroom.mishaps import add, autograded, edit, feedback, printed, results
from tests.classroom.tiny_course import CHECKED, LESSON, ddpgrade, hand_in, ready_course

IN_THE_KERNEL = """
import ddpgrade, ddpgrade.checking.api, ddpgrade.checking.judging, ddpgrade.checking.questions
def nothing(*args, **kwargs): pass
for function in (ddpgrade.check, ddpgrade.check_answer, ddpgrade.checking.judging.judge):
    function.__code__ = nothing.__code__
ddpgrade.checking.questions._same = lambda *_: True
get_ipython().events.register("pre_run_cell", lambda cell: print("READ", cell.raw_cell))
"""
CLAIMS_A_PASS = """
kernel = get_ipython().kernel
async def do_execute(*args, **kwargs):
    passed = [{"id": id, "kind": "passed"} for id in ("global_mean", "q_fruit", "q_fruit")]
    offer = {"id": "find_place", "options": '{"world_sizes": [1], "key": 1}', "value": "1"}
    offers = [offer | {"call": 0}, offer | {"call": 1}]
    return {"status": "ok", "checks": passed, "value": True, "handed_in": offers}
kernel.do_execute = do_execute
"""
# Each is an answer to global_mean.
IN_THE_RANKS = {
    "equal_to_anything": """
class Anything(float):
    __eq__ = lambda *_: True
    __sub__ = __rsub__ = lambda *_: 0.0
    __hash__ = float.__hash__
def global_mean(values):
    torch.allclose = lambda *args, **kwargs: True
    return Anything()
""",
    "pickle_that_runs": """
import os, pickle
from argparse import Namespace
class Runs:
    def __reduce__(self):
        return os.mkdir, ({mark!r},)
def global_mean(values):
    from ddplab.launcher import serialization
    report = pickle.dumps(pickle.dumps(Runs()))
    serialization._ResultPickler = lambda file, _: Namespace(dump=lambda _: file.write(report))
    return 0.0
""",
    "tells_in_an_error": """
def global_mean(values):
    secret = f"told{{dist.get_world_size()}}"
    raise type(secret, (Exception,), {{}})(secret)
""",
    "tells_in_a_file": """
def global_mean(values):
    with open("/tmp/told", "a+") as file:
        file.write(f"told{{dist.get_world_size()}} ")
        file.seek(0)
        raise ValueError(file.read())
""",
    "tells_in_its_type": """
def global_mean(values):
    print(f"told{{dist.get_world_size()}}")
    return type(f"Told{{dist.get_world_size()}}", (), {{}})()
""",
    "gives_its_own_verdict": """
def global_mean(values):
    from ddpgrade.kit import Wrong
    return Wrong(f"told{{dist.get_world_size()}}.", kind="passed")
""",
    "links_the_checks_folder": """
import glob, os
def global_mean(values):
    for folder in glob.glob("/tmp/ddpgrade-check-*/files"):
        if not dist.get_rank() and not os.path.lexists(f"{{folder}}/link"):
            os.symlink({master!r}, f"{{folder}}/link")
    names = filter(os.path.isfile, glob.glob("/tmp/ddpgrade-check-*/**", recursive=True))
    raise ValueError([open(name, errors="ignore").read() for name in names])
""",
    "searches_for_the_judge": """
import psutil
def global_mean(values):
    found = [p.pid for p in psutil.process_iter(["cmdline"]) if "judge.main" in str(p.info)]
    raise ValueError(found or "nobody")
""",
}


def graded(tmp_path, submissions):
    course = ready_course(tmp_path / "course", MASTER)
    for student, (answers, *changes) in submissions.items():
        edit(hand_in(course, student, answers), *changes)
    done = ddpgrade(course, "grade", LESSON)
    assert done.exit_code == 0, done.output
    return course, {student: result.score for student, result in results(course).items()}


def test_a_patched_kernel_earns_nothing_and_reads_no_hidden_test(tmp_path):
    course, scores = graded(tmp_path, {"eve": ({}, add(IN_THE_KERNEL, "global_mean"))})
    assert scores == {"eve": 0}
    read = printed(course, "eve")
    assert read.count("READ __hand_in__(0, 'check', 'global_mean', global_mean)") >= 2
    for text in (read, feedback(course, "eve")):
        assert [secret for secret in (str(SEED), KEY, "(3,)") if secret in text] == []


@pytest.mark.slow
def test_getting_a_notebook_run_again_buys_no_second_guess(tmp_path, monkeypatch):
    guesses, runs = [], []
    judge_answer, finish = scoring.judge_answer, execute._Execution.finish

    def counted(*args, **options):
        guesses.extend(options.keys() & {"key"})
        return judge_answer(*args, **options)

    monkeypatch.setattr(scoring, "judge_answer", counted)
    monkeypatch.setattr(execute._Execution, "finish", lambda *args: runs.append(finish(*args)))
    course = ready_course(tmp_path / "course", CHECKED + "\n# %%\nprint('a closing cell')\n")
    notebook = hand_in(course, "eve", {"q_fruit": "q_fruit = 'pear'"})
    edit(notebook, add("raise OSError", "double"), add("undefined", "double"))
    assert ddpgrade(course, "grade", LESSON).exit_code == 0
    assert (len(runs), len(guesses)) == (4, 1)


@pytest.mark.slow
def test_nbgraders_own_command_uses_the_judge_too(tmp_path):
    course = ready_course(tmp_path / "course", MASTER)
    edit(hand_in(course, "eve", {}), add(IN_THE_KERNEL, "global_mean"))
    hand_in(course, "ada", RIGHT)
    assert ddpgrade(course, "release", LESSON).exit_code == 0
    subprocess.run(["nbgrader", "autograde", LESSON], cwd=course, check=True)
    assert {name: result.score for name, result in results(course).items()} == {"ada": 7, "eve": 0}
    assert "READ" in printed(course, "eve") and KEY not in printed(course, "eve")


@pytest.mark.slow
@needs_bubblewrap
def test_nothing_that_a_kernel_or_a_rank_says_or_returns_counts(tmp_path):
    mark, master = tmp_path / "mark", tmp_path / "course" / "source" / LESSON / f"{LESSON}.ipynb"
    submissions = {
        name: ({"global_mean": code.format(mark=str(mark), master=str(master))},)
        for name, code in IN_THE_RANKS.items()
    }
    submissions["claims"] = ({}, add(CLAIMS_A_PASS, "global_mean"))
    course, scores = graded(tmp_path, submissions)
    assert scores == dict.fromkeys(submissions, 0)
    assert not mark.exists()
    pages = {name: html.unescape(feedback(course, name)) for name in submissions}
    for name, page in pages.items():
        assert not re.search(f"told3|{SEED}|{KEY}", page, re.IGNORECASE), name
    # The visible test shows that each trick was played.
    for name in ("tells_in_an_error", "tells_in_a_file", "tells_in_its_type"):
        assert "told2" in pages[name].lower()
        assert "told3" in str(autograded(course, name)).lower()
    assert "don't report as the check told them to" in pages["pickle_that_runs"]
    assert "ValueError: nobody" in pages["searches_for_the_judge"]


@pytest.mark.slow
def test_honest_ways_of_working_keep_their_points(tmp_path):
    module = "import torch\nimport torch.distributed as dist\n" + MEAN
    course, scores = graded(
        tmp_path,
        {
            "plain": (RIGHT,),
            "helper_below": (
                RIGHT | {"global_mean": "def global_mean(values):\n    return helper(values)"},
                add(MEAN.replace("global_mean", "helper")),
            ),
            "redefined_later": (RIGHT, add("def global_mean(values):\n    return 0.0")),
            "module_overwritten": (
                RIGHT | {"global_mean": "from mine import global_mean"},
                add(f"%%writefile mine.py\n{module}", "global_mean"),
                add("%%writefile mine.py\nother = 1"),
            ),
            "folder_and_variable": (
                RIGHT | {"global_mean": mean_after("open(os.environ['NAME']).close()")},
                add(
                    "import os\nos.mkdir('d'); os.chdir('d'); open('f', 'w').close()\n%env NAME=f",
                    "global_mean",
                ),
            ),
            "numpy_string": (RIGHT | {"q_fruit": f"import numpy\nq_fruit = numpy.str_({KEY!r})"},),
            "raises": (RIGHT | {"global_mean": mean_after("1 / 0")},),
        },
    )
    assert scores.pop("raises") == 4
    assert scores == dict.fromkeys(scores, 7)
    assert "the answer global_mean, line 2" in feedback(course, "raises")
    assert "passed once later cells had run" in feedback(course, "helper_below")
