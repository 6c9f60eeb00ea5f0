"""The runs behind a page's practice questions."""

import json
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup

from ddplab.quiz.load import load
from ddplab.quiz.model import Experiment
from tests.quiz.samples import write_questions
from tools.website import SiteError, questions, runs
from tools.website.runs import CachedRuns

RANDOM = Experiment("print(os.urandom(8).hex())", world_size=1)


def test_a_run_is_reused_until_its_code_or_torch_changes_or_it_is_damaged(tmp_path, monkeypatch):
    def output(experiment=RANDOM):
        return CachedRuns(tmp_path).result(experiment, must_succeed=True).output

    seen = [output()]
    assert output() == seen[0]
    (file,) = tmp_path.iterdir()
    file.write_text("{")
    seen += [output(), output(replace(RANDOM, setup="pass"))]
    monkeypatch.setattr(runs, "version", lambda _: "another")
    assert len({*seen, output()}) == 4


@pytest.mark.slow
def test_a_right_answer_that_fails_stops_the_build(tmp_path):
    question = load(write_questions(tmp_path))["hostile"]
    question = replace(question, run=replace(question.run, expect="False"))
    with pytest.raises(SiteError, match="lesson, practice question hostile: this code should"):
        questions.question_html(question, "lesson", CachedRuns(tmp_path / "cache"))


@pytest.mark.slow
def test_an_answer_that_was_not_run_says_so_and_shows_no_run(tmp_path, monkeypatch):
    monkeypatch.setattr(questions, "MOST_RUN", 8)
    question = load(write_questions(tmp_path))["total"]
    html = questions.question_html(question, "lesson", CachedRuns(tmp_path / "cache"))
    answers = json.loads(BeautifulSoup(html, "html.parser").script.string)["answers"]
    ran = {name for name, view in answers.items() if "ddp-q-run" in view["feedback"]}
    not_run = {name for name, view in answers.items() if "is only marked" in view["feedback"]}
    assert ran == {"0,1", "0,0", "0,2", "1,1", "2,1"}
    assert not_run == {"1,0", "1,2", "2,0", "2,2"}
    assert "[rank 1] value 14" in answers["2,1"]["feedback"]
