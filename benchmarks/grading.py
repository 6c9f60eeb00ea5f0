"""Time `ddpgrade grade` on a generated class. Run it from the top folder, on an idle machine.

    throughput   against `nbgrader autograde`, with the scores compared
    scale        time and memory as the class grows
    repeat       three runs, the last with every core busy, with the grades compared

It exits with 1 if scores differ where they must not.
"""

import argparse
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import nbformat
import psutil
from nbformat.v4 import new_code_cell, new_notebook

from ddpgrade.classroom.course import CONFIG_FILE, Course
from ddpgrade.classroom.gradebook.read_grades import lesson_results
from ddpgrade.classroom.sample.generate import Sampled, sample_class
from ddplab.course import activate

SMALL = "small"
PARTS = ("throughput", "scale", "repeat")
BASELINES = {
    "stock": "nbgrader autograde, without our preprocessors",
    "course": "nbgrader autograde, with this course's settings",
}
STOCK_SETTINGS = """
from nbgrader.converters import Autograde

c.Autograde.sanitize_preprocessors = Autograde.sanitize_preprocessors.default()
c.Autograde.autograde_preprocessors = Autograde.autograde_preprocessors.default()
"""


@dataclass(frozen=True)
class Measured:
    seconds: float
    grader_mb: float
    total_mb: float
    log: str


def small_course(real: Course, folder: Path) -> Course:
    """A lesson without PyTorch, on which the time is nearly all the grader's own."""

    def cell(source: str, name: str, points: int = 0) -> nbformat.NotebookNode:
        kind = {"grade": bool(points), "locked": bool(points), "solution": not points}
        settings = kind | {"grade_id": name, "schema_version": 3}
        settings |= {"points": points} if points else {}
        return new_code_cell(source, id=name, metadata={"nbgrader": settings})

    cells = []
    for n in range(2, 6):
        solution = f"    result = list(values)\n    result.append({n})\n    return result\n"
        answer = f"def add{n}(values):\n    ### BEGIN SOLUTION\n{solution}    ### END SOLUTION"
        hidden = f"### BEGIN HIDDEN TESTS\nassert add{n}([7]) == [7, {n}]\n### END HIDDEN TESTS"
        cells += [
            cell(answer, f"add{n}"),
            cell(f"assert add{n}([]) == [{n}]", f"add{n}_visible", 1),
            cell(hidden, f"add{n}_hidden", 2),
        ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    master = folder / "source" / SMALL / f"{SMALL}.ipynb"
    master.parent.mkdir(parents=True)
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), master)
    shutil.copy(real.root / CONFIG_FILE, folder)
    return Course.open(folder)


def measure(command: list[str], folder: Path, *, memory: bool = False) -> Measured:
    """Memory is PSS, which counts a shared page once. Reading it takes time, so it is optional."""
    grader = total = 0
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = psutil.Popen(command, cwd=folder, stdout=log, stderr=log)
        while memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = [p.memory_full_info().pss for p in (process, *process.children(True))]
                grader, total = max(grader, sizes[0]), max(total, sum(sizes))
            time.sleep(0.5)
        process.wait()
        seconds = time.perf_counter() - began
        log.seek(0)
        return Measured(seconds, grader / 2**20, total / 2**20, log.read())


@dataclass(frozen=True)
class Bench:
    course: Course
    lesson: str
    scratch: Path
    options: list[str]

    def new_class(self, students: int) -> tuple[Path, list[Sampled]]:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        return folder, sample_class(self.course, self.lesson, folder, students=students)

    def grade(self, folder: Path, *, memory: bool = False) -> Measured:
        run = measure(["ddpgrade", "grade", self.lesson, *self.options], folder, memory=memory)
        if "Feedback is in" not in run.log:
            sys.exit(run.log)
        return run

    def scores(self, folder: Path) -> dict[str, float]:
        results = lesson_results(Course.open(folder), self.lesson)
        return {r.student: r.score for r in results if r.status == "graded" and r.score is not None}

    def autograde(self, folder: Path) -> tuple[float, dict[str, float]]:
        """Where nbgrader gives up on the whole class, it is started again without that student."""
        seconds, excluded = 0.0, list[str]()
        while True:
            without = f"--CourseDirectory.student_id_exclude={','.join(excluded)}"
            run = measure(["nbgrader", "autograde", self.lesson, without], folder)
            seconds += run.seconds
            if "old version" not in run.log:
                break
            excluded.append(re.findall(r"Sanitizing .*/submitted/([^/]+)/", run.log)[-1])
        with Course.open(folder).gradebook() as book:
            return seconds, {
                each.student_id: each.score
                for each in book.assignment_submissions(self.lesson)
                if (folder / "autograded" / each.student_id / self.lesson).is_dir()
            }


def throughput(bench: Bench, students: int, baselines: list[str]) -> bool:
    folder, sampled = bench.new_class(students)
    seconds, ours = bench.grade(folder).seconds, bench.scores(folder)
    print(f"ddpgrade grade, with feedback: {len(ours)} graded in {seconds:.1f} s")
    print(f"  again, with nothing changed: {bench.grade(folder).seconds:.1f} s")
    accidents, agreed = {each.student: each.accident for each in sampled}, True
    for baseline in baselines:
        folder, _ = bench.new_class(students)
        if baseline == "stock":
            with (folder / CONFIG_FILE).open("a") as settings:
                settings.write(STOCK_SETTINGS)
        taken, theirs = bench.autograde(folder)
        both = sorted(ours.keys() & theirs.keys())
        different = [student for student in both if ours[student] != theirs[student]]
        print(f"{BASELINES[baseline]}: {len(theirs)} graded in {taken:.1f} s")
        if theirs:
            print(f"  ddpgrade's throughput: {len(ours) / seconds / (len(theirs) / taken):.2f}x")
        print(f"  equal scores: {len(both) - len(different)} of the {len(both)} that both graded")
        for student in different:
            accident = accidents[student]
            print(f"    {student} ({accident}): {ours[student]:g}, against {theirs[student]:g}")
            # Stock nbgrader takes points for some accidents. Nothing else may differ.
            agreed &= baseline == "stock" and bool(accident) and ours[student] > theirs[student]
        agreed &= bool(both)
    return agreed


def scale(bench: Bench, sizes: list[int]) -> bool:
    print("submissions  seconds  each  grader MB  with kernels MB")
    for size in sizes:
        run = bench.grade(bench.new_class(size)[0], memory=True)
        times = f"{run.seconds:7.1f}  {run.seconds / size:4.2f}"
        print(f"{size:11}  {times}  {run.grader_mb:9.0f}  {run.total_mb:15.0f}")
    return True


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    spin = [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
    spinners = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def repeat(bench: Bench, students: int) -> bool:
    outcomes, runs = [], []
    for busy in (False, False, True):
        folder, _ = bench.new_class(students)
        with busy_cores() if busy else contextlib.nullcontext():
            print(f"{'busy' if busy else 'idle'}: {bench.grade(folder).seconds:.1f} s")
        results = lesson_results(Course.open(folder), bench.lesson)
        runs += results
        outcomes.append(
            {r.student: (r.status, r.score, [e.score for e in r.exercises]) for r in results}
        )
    different = [s for s in outcomes[0] if any(run[s] != outcomes[0][s] for run in outcomes)]
    print(f"identical in all three: {students - len(different)} of {students}", *different)
    for result in (result for result in runs if result.student in different):
        print(" ", result)
    return not different


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--lesson", default="01_process_groups", help=f"a lesson, or {SMALL} for a generated one")
    add("--students", type=int, default=20, help="for throughput and repeat")
    add("--baselines", nargs="+", choices=list(BASELINES), default=["stock"])
    add("--scale-lesson", default=SMALL, help="the lesson for scale")
    add("--sizes", nargs="+", type=int, default=[20, 200], help="the classes for scale")
    add("--jobs", type=int, help="passed to ddpgrade grade")
    add("--every-cell", action="store_true", help="passed to ddpgrade grade")
    asked = parser.parse_args()
    options = [f"--jobs={asked.jobs}"] * bool(asked.jobs) + ["--every-cell"] * asked.every_cell

    activate()
    real, sound = Course.open(Path.cwd()), True
    with tempfile.TemporaryDirectory(prefix="ddpgrade-bench-") as name:
        small = small_course(real, Path(name, SMALL))
        for part in asked.parts:
            lesson = asked.scale_lesson if part == "scale" else asked.lesson
            course = small if lesson == SMALL else real
            bench = Bench(course, course.require(lesson), Path(name), options)
            cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
            print(f"\n{part}: {lesson}, {cores} cores, load {load:.1f} at the start", flush=True)
            if part == "throughput":
                sound &= throughput(bench, asked.students, asked.baselines)
            elif part == "scale":
                sound &= scale(bench, asked.sizes)
            else:
                sound &= repeat(bench, asked.students)
    sys.exit(not sound)


if __name__ == "__main__":
    main()
