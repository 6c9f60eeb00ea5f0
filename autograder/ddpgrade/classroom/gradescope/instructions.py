"""What an instructor has to set on Gradescope for a lesson's zip, and what to beware of."""

import ast
import textwrap
from collections.abc import Iterator

import nbformat

from ddpgrade.classroom.autograde.check_calls import split
from ddpgrade.classroom.autograde.grading_kernel import HAND_IN
from ddpgrade.classroom.autograde.parsing import parse
from ddpgrade.classroom.autograde.reference import grade_id, hidden_region, is_test
from ddpgrade.classroom.course import Course
from ddpgrade.classroom.gradebook.lateness import LateRules
from ddpgrade.classroom.release.points import points_in_force

CONTAINER = "2.0 CPU, 3.0GB RAM"


def instructions(course: Course, lesson: str, minutes: int) -> Iterator[str]:
    automatic, by_hand, exposed = 0.0, dict[str, float](), []
    for master in sorted(course.folder("source", lesson).glob("*.ipynb")):
        points = points_in_force(course, lesson, master.stem)
        for cell in nbformat.read(master, 4).cells:
            name = str(grade_id(cell))
            if is_test(cell):
                automatic += points[name]
                if any(map(_reaches_the_kernel, hidden_region(course).findall(cell.source))):
                    exposed.append(name)
            elif name in points:
                by_hand[name] = points[name]
    total = automatic + sum(by_hand.values())
    scale = (course.term.out_of(lesson) or total) / total if total else 1

    yield "It holds the solutions, so keep it from students. In the programming assignment, set:"
    yield f"  Autograder Points: {automatic * scale:g}"
    yield f"  Container Specifications: {CONTAINER}"
    yield f"  Autograder Timeout: {minutes} minutes"
    if by_hand:
        questions = ", ".join(f"{name} ({most * scale:g})" for name, most in by_hand.items())
        yield f"  Manual Grading, with these questions and points: {questions}"
    rules = LateRules.of(course)
    if rules.term or rules.plugin:
        yield "Your late rule is not applied there: due dates and lateness are Gradescope's."
    if exposed:
        yield (
            "These hidden tests run in the student's kernel, whose code can read them and quote "
            f"them in a visible test's error: {', '.join(exposed)}. Use check or check_answer."
        )


def _reaches_the_kernel(hidden: str) -> bool:
    """Whether a hidden region has more than imports, and checks whose options are written out."""
    test = split(textwrap.dedent(hidden))
    tree = parse(test.kernel_code)
    if tree is None or any(call.left - {"answer"} for call in test.calls):
        return True
    code = (node for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom))
    return not all(ast.unparse(node).startswith(f"{HAND_IN}(") for node in code)
