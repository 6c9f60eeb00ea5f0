"""Everything has an HTML form and a plain one, and users' text stays text."""

import configparser
import re
from html.parser import HTMLParser

from hypothesis import given, settings
from hypothesis import strategies as st

from ddpgrade.checking.hints import hints_html
from ddplab.analysis.diagnosis import Diagnosis, Evidence
from ddplab.display import markup, show_note, show_output, views
from ddplab.trace.events import SourceLine
from tests.masters.lessons import REPOSITORY

HOSTILE = st.lists(
    st.sampled_from(["<img src=x>", "</div>", "&lt;", "`", ": ", "\n", "  ", '"', "a"]), max_size=8
).map("".join)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.open, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data


def diagnosis(cell=7, line=9, words="barrier"):
    evidence = Evidence((0,), words, SourceLine(f"Cell {cell}", line, words, True), words)
    return Diagnosis("deadlock", (0, 1), words, (evidence, Evidence((1,), "returned")), words)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(HOSTILE)
def test_any_text_is_shown_and_never_becomes_markup(words):
    def letters(string):
        return re.sub(r"[\s`]", "", string)

    pages = (
        views.note_html(words),
        markup.code_block(words),
        hints_html([words]),
        markup.lanes([words]),
        views.problem_html(diagnosis(7, 9, words)),
    )
    for page in map(Page, pages):
        assert "img" not in page.tags and page.open == []
        assert letters(words) in letters(page.text)


def test_tones_differ_in_more_than_colour():
    tones = ("pass", "fail", "caution", "hint", "info")
    assert len({Page(views.note_html("x", tone)).text for tone in tones}) == len(tones)


def test_outside_a_notebook_only_text_is_printed(capsys):
    show_output([[], []])
    show_output([["a", "b"], [], ["<c>"]])
    show_note("x: `y`", "pass")
    assert capsys.readouterr().out == "[rank 0] a\n[rank 0] b\n[rank 2] <c>\nx: `y`\n"


def test_nbval_forgives_the_cell_number_in_both_forms_and_nothing_else():
    rules = configparser.ConfigParser()
    rules.read(REPOSITORY / "tests/masters/nbval.cfg")
    rule = rules["cell number"]
    for form in (views.problem_html, lambda found: str(found).splitlines()[1]):
        same, renumbered, moved = (
            re.sub(rule["regex"], rule["replace"], form(diagnosis(*place)))
            for place in ((7, 9), (12, 9), (7, 8))
        )
        assert same == renumbered != moved


def test_a_notebook_gets_both_forms(kernel):
    reply = kernel.run(
        "launch(lambda: print('<i>'))\ncheck('global_mean', mean_by_objects)\n"
        "with expect_failure(): launch(lambda: 1 / dist.get_rank())"
    )
    output, verdict, failure = (shown["data"] for shown in reply.of("display_data"))
    assert output["text/plain"] == "[rank 0] <i>\n[rank 1] <i>"
    assert Page(output["text/html"]).text.split() == ["rank", "0", "<i>", "rank", "1", "<i>"]
    assert verdict["text/plain"] == "global_mean: passed on 2 and 3 ranks."
    assert Page(verdict["text/html"]).text == "✓" + verdict["text/plain"]
    assert "ZeroDivisionError" in failure["text/plain"] and "<table" in failure["text/html"]
    assert reply.of("stream", "execute_result", "error") == []  # each would change a grade


def test_redirected_output_is_printed(kernel):
    reply = kernel.run(
        "import contextlib, io\n"
        "with contextlib.redirect_stdout(io.StringIO()) as caught: launch(print, 'a')\n"
        "print(repr(caught.getvalue()))"
    )
    assert reply.text == "'[rank 0] a\\n[rank 1] a\\n'\n"


def test_a_failed_check_is_one_error_with_no_frames_and_a_person_gets_one_card(kernel):
    batch, person = (
        kernel.run("check('global_mean', mean_of_means)", watched) for watched in (False, True)
    )
    assert batch.error == batch.of("error")[0]["evalue"] and batch.text == ""
    assert [error["ename"] for error in person.of("error")] == ["CheckFailed"]
    assert person.error == batch.error.splitlines()[0]
    (card,) = (shown["data"] for shown in person.of("display_data"))
    assert card["text/plain"] == batch.error
    assert "mean of the local means" in Page(card["text/html"]).text

    caught = "try: check('global_mean', mean_of_means)\nexcept CheckFailed: pass"
    assert kernel.run(caught, watched=True).text == ""
