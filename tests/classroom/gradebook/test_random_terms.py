"""Random terms, in which every export must agree with a plain model of the rules."""

import json
import math
import random
import re
import shutil
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from ddpgrade.classroom.term import times
from tests.classroom.mishaps import feedback, gradebook
from tests.classroom.rosters import enrol, released_course, zipped
from tests.classroom.tiny_course import KEY, LESSON, MASTER, ddpgrade, exported, save

STUDENTS = {"ada": 101, "ben": 102, "cy": 103}
ROSTER = "Student,ID,SIS Login ID\n" + "".join(f"{s},{n},{s}\n" for s, n in STUDENTS.items())
POINTS = {"double_visible": 2, "double_hidden": 3, "q_fruit_test": 1.5}
START, DAY = datetime(2031, 3, 1, tzinfo=UTC), timedelta(days=1)
RULES = {None: "", "zero": '[late]\nrule = "zero"', "daily": "[late]\npercent_per_day = 20"}


@dataclass(frozen=True)
class Answer:
    text: str
    passes: tuple[str, ...]
    helper: str = ""


BOTH = ("double_visible", "double_hidden")
ANSWERS = {
    "double": [
        Answer("def double(x):\n    return x", ()),
        Answer("def double(x):\n    return 4", ("double_visible",)),
        Answer("def double(x):\n    return 2 * x", BOTH),
        Answer("def double(x):\n    return n * x", (), helper="n = 3"),
        Answer("def double(x):\n    return n * x", BOTH, helper="n = 2"),
    ],
    "q_fruit": [
        Answer("q_fruit = 'fig'", ()),
        Answer("q_fruit = 'pear'", ()),
        Answer(f"q_fruit = {KEY!r}", ("q_fruit_test",)),
    ],
}


def exercise(test):
    return test.rpartition("_")[0]


@dataclass
class Submission:
    answers: dict[str, Answer]
    number: int
    time: datetime
    marked_late: bool


@dataclass
class Model:
    """What docs/scores.md says, with nothing stored but what happened."""

    now: datetime = START
    due: datetime | None = None
    rule: str | None = None
    out_of: float | None = None
    archived: bool = False
    points: dict = field(default_factory=POINTS.copy)
    extensions: dict = field(default_factory=dict)
    collected: dict = field(default_factory=dict)
    timed: set = field(default_factory=set)  # The submissions whose time was given, by number.
    graded: dict = field(default_factory=dict)  # By student: the answers and points of that day.
    manual: dict = field(default_factory=dict)  # By student, answer and test.
    comments: dict = field(default_factory=dict)  # By student and answer.

    def deadline(self, student):
        return self.due and max(self.due, self.extensions.get(student, self.due))

    def standing(self, student):
        work, due = self.collected.get(student), self.deadline(student)
        if work is None:
            overdue = due < self.now if due else self.collected
            return (0, "missing") if overdue else (None, "not due")
        answers, points = self.graded.get(student, (None, None))
        if answers != work.answers or (points != self.points and not self.archived):
            return None, "not graded"
        score, most = 0, sum(self.points.values())
        for test, worth in self.points.items():
            answer = answers[exercise(test)]
            automatic = worth * (test in answer.passes)
            score += min(worth, self.manual.get((student, answer, test), automatic))
        if not self.rule or not due:
            days = 0
        elif work.number in self.timed:
            days = math.ceil((work.time - due) / DAY)
        elif work.marked_late and (self.rule == "daily" or due != self.due):
            return None, "not graded"
        else:
            days = int(work.marked_late)
        if days > 0:
            score = 0 if self.rule == "zero" else max(0, score - most * 0.2 * days)
        return score * (self.out_of or most) / most, "graded"


class Term:
    """Each public method is one thing that can happen, to the real course and to the model."""

    def __init__(self, course, seed):
        self.course, self.random, self.model = course, random.Random(seed), Model()
        self.latest, self.downloads, self.numbers = {}, [], iter(range(9001, 9999))
        self.collected_again = set()
        self.overrides, self.master_points = {}, POINTS.copy()
        self.starter = (course / "notebooks" / LESSON / f"{LESSON}.ipynb").read_text("utf-8")

    def submit(self):
        model = self.model
        student = self.random.choice([*STUDENTS, *[who for who, _ in model.comments] * 3])
        answers = {name: self.random.choice(choices) for name, choices in ANSWERS.items()}
        earlier = [download[student] for download in self.downloads if student in download]
        if earlier:  # Most resubmissions keep an answer, or go back to one.
            for name in self.random.sample(list(ANSWERS), self.random.choice([0, 1, 1, 2])):
                answers[name] = self.random.choice(earlier).answers[name]
        model.now += timedelta(hours=self.random.randint(1, 20))
        late = bool(model.due and model.now > model.due)
        self.latest[student] = Submission(answers, next(self.numbers), model.now, late)
        self.downloads.append(dict(self.latest))

    def collect(self):
        if not self.downloads:
            return
        self._unarchive()
        download = self.random.choice([self.downloads[-1], self.random.choice(self.downloads)])
        files = {
            f"{s}{'_LATE' * w.marked_late}_{STUDENTS[s]}_{w.number}_{LESSON}.ipynb": self._file(w)
            for s, w in download.items()
        }
        options = [zipped(self.course / "download.zip", files).name]
        if timed := self.random.random() < 0.7:
            rows = "".join(f"{s},{work.time.isoformat()}\n" for s, work in download.items())
            (self.course / "times.csv").write_text(f"student_id,submitted_at\n{rows}")
            options += ["--times", "times.csv"]
        self._run("collect", LESSON, *options)
        self.collected_again.update(download)
        for student, work in download.items():
            if work.number >= self.model.collected.get(student, work).number:
                self.model.collected[student] = work
                self.model.timed.update([work.number] * timed)

    def grade(self):
        model = self.model
        if not model.collected:
            return
        self._unarchive()
        students = self.random.choice([list(model.collected)] * 3 + [[min(model.collected)]])
        done = ddpgrade(self.course, "grade", LESSON, *(f"--student={s}" for s in students))
        for student in students:
            model.graded[student] = (model.collected[student].answers, dict(model.points))
        self.collected_again.difference_update(students)
        assert done.exit_code == any(model.standing(s)[0] is None for s in students), done.output
        for student in students:
            page, score = feedback(self.course, student), model.standing(student)[0]
            shown = re.search(r"Score: ([\d.]+)", page)
            line = re.search(rf"\] {student}: ([\d.]+)/", done.stdout)
            for found in (shown, line):
                assert (found and float(found[1])) == pytest.approx(score, abs=0.0051)
            answers = model.graded[student][0].values()
            comments = [model.comments.get((student, answer)) for answer in answers]
            assert re.findall(r"remark \d+", page) == list(filter(None, comments))

    def grade_by_hand(self):
        """As in Formgrader, which shows the answer that was graded last."""
        model = self.model
        if not model.graded:
            return
        student, test = self.random.choice(list(model.graded)), self.random.choice(list(POINTS))
        answer = model.graded[student][0][exercise(test)]
        score = self.random.choice([None, 0, 0.5, model.points[test]])
        comment = f"remark {self.random.randrange(10_000)}"
        with gradebook(self.course) as book:
            book.find_grade(test, LESSON, LESSON, student).manual_score = score
            book.find_comment(exercise(test), LESSON, LESSON, student).manual_comment = comment
            book.db.commit()
        model.comments[student, answer] = comment
        model.manual.pop((student, answer, test), None)
        if score is not None:
            model.manual[student, answer, test] = score

    def set_due_date(self):
        self.model.due = self.model.now + timedelta(hours=self.random.randint(-30, 30), minutes=30)
        self._run("due", LESSON, self.model.due.isoformat())

    def extend(self):
        if self.model.due:
            student = self.random.choice(list(STUDENTS))
            until = self.model.extensions[student] = (
                self.model.due + self.random.randint(1, 4) * DAY
            )
            self._run("due", LESSON, until.isoformat(), "--student", student)

    def change_points(self):
        test = self.random.choice(list(POINTS))
        worth = self.random.choice([1, 4] if test == "double_hidden" else [0, 1, 4])
        self.model.points[test] = worth
        if test in self.overrides or self.random.random() < 0.6:
            self.overrides[test] = worth
            self._write_settings()
            return
        self.master_points[test], master = worth, MASTER
        for name, points in self.master_points.items():
            master = re.sub(rf'(?<="{name}" points=).*', str(points), master)
        save(self.course, master)
        self._run("release", LESSON)

    def change_rules(self):
        self.model.rule = self.random.choice(list(RULES))
        self.model.out_of = self.random.choice([None, 100])
        self._write_settings()

    def archive(self):
        """Too early, perhaps. Work that was only collected again is graded first."""
        model = self.model
        same = {s for s in model.graded if model.graded[s][0] == model.collected[s].answers}
        if model.collected and not model.archived and not same & self.collected_again:
            shutil.move(self.course / "submitted", self.course / "archive")
            model.archived = True

    def check_export(self):
        rows = exported(self.course)
        for student in STUDENTS:
            score, most, status = rows[student, LESSON]
            expected, expected_status = self.model.standing(student)
            assert status == expected_status, student
            assert (float(score) if score else None) == pytest.approx(expected, abs=1e-4), student
            assert float(most) == (self.model.out_of or sum(self.model.points.values()))
            assert 0 <= float(score or 0) <= float(most)
            for page in self.course.glob(f"feedback/{student}/*/*.html"):
                shown = re.search(r"Score: ([\d.]+)", page.read_text("utf-8"))
                assert (shown and float(shown[1])) == pytest.approx(expected, abs=0.0051), student

    def _unarchive(self):
        if self.model.archived:
            shutil.move(self.course / "archive", self.course / "submitted")
            self.model.archived = False

    def _file(self, work):
        notebook = json.loads(self.starter)
        cells = {cell["id"]: cell for cell in notebook["cells"]}
        for name, answer in work.answers.items():
            cells[name]["source"] = answer.text
        helper = {"id": "mine", "metadata": {}, "source": work.answers["double"].helper}
        notebook["cells"].insert(0, cells["double"] | helper)
        return json.dumps(notebook)

    def _write_settings(self):
        model = self.model
        lines = [
            f"out_of = {model.out_of}" if model.out_of else "",
            RULES[model.rule],
            f"[lessons.{LESSON}]",
            f'due = "{model.due.isoformat()}"' if model.due else "",
            *(f"points.{test} = {worth}" for test, worth in self.overrides.items()),
        ]
        (self.course / "term.toml").write_text("\n".join(lines))

    def _run(self, *arguments):
        done = ddpgrade(self.course, *arguments)
        assert done.exit_code == 0, done.output


ROUND = (Term.submit, Term.submit, Term.collect, Term.grade, Term.grade_by_hand)
STORIES = {
    ROUND: 3,
    (Term.submit, Term.collect): 2,
    (Term.submit,): 1,
    (Term.collect,): 2,
    (Term.grade,): 2,
    (Term.grade_by_hand,): 3,
    (Term.set_due_date,): 1,
    (Term.extend,): 2,
    (Term.change_points,): 2,
    (Term.change_rules,): 2,
    (Term.archive, Term.change_points): 2,
}


@pytest.mark.parametrize(
    ("seed", "length"),
    [(1, 4), (2, 4), *(pytest.param(n, 30, marks=pytest.mark.slow) for n in range(3, 15))],
)
def test_every_export_agrees_with_the_model(tmp_path, tmp_path_factory, monkeypatch, seed, length):
    course = released_course(tmp_path, tmp_path_factory)
    assert enrol(course, ROSTER).exit_code == 0
    term = Term(course, seed)
    monkeypatch.setattr(
        times, "system_time", SimpleNamespace(time=lambda: term.model.now.timestamp())
    )
    opening = [Term.change_rules, *[Term.set_due_date] * bool(seed % 4), *ROUND, *ROUND]
    stories = term.random.choices(list(STORIES), list(STORIES.values()), k=length)
    for step in opening + [step for story in stories for step in story]:
        step(term)
        print(step.__name__, term.model)
        if step is not Term.submit:
            term.check_export()
