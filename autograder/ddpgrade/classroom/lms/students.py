"""The students of a class, and looking one up by id, email, Canvas ID or name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from ddpgrade.classroom.course import Course


@dataclass(frozen=True)
class Student:
    """The fields of nbgrader's `Student`. `lms_user_id` is the number in Canvas's ID column."""

    id: str
    first_name: str = ""
    last_name: str = ""
    email: str = ""
    lms_user_id: str = ""

    @property
    def name(self) -> str:
        return f"{self.first_name} {self.last_name}".strip()

    def updated_by(self, other: "Student") -> "Student":
        return replace(self, **{field: value for field, value in asdict(other).items() if value})


def enrolled(course: Course) -> list[Student]:
    """Everyone in the gradebook, and everyone who has a folder in submitted/."""
    folders = course.folder("submitted").glob("[!.]*")
    students = {folder.name: Student(folder.name) for folder in folders if folder.is_dir()}
    with course.gradebook() as book:
        for student in book.students:
            details = (student.first_name, student.last_name, student.email, student.lms_user_id)
            students[student.id] = Student(student.id, *(detail or "" for detail in details))
    return [students[name] for name in sorted(students)]


def fold(text: str) -> str:
    """The text in a form for comparing: without case, outer spaces or separate accents."""
    # macOS takes accents apart in file names.
    return unicodedata.normalize("NFC", text).strip().casefold()


class StudentIndex:
    """Students by id, email, Canvas ID and name. A look-up returns all who match."""

    def __init__(self, students: Iterable[Student]) -> None:
        self.all = list(students)
        self._index: dict[tuple[str, str], list[Student]] = defaultdict(list)
        for student in self.all:
            keys = {
                "id": fold(student.id),
                "email": fold(student.email),
                "canvas": student.lms_user_id,
                "name": " ".join(words(student.name)),
            }
            for kind, key in keys.items():
                if key:
                    self._index[kind, key].append(student)

    def by_id(self, student_id: str) -> list[Student]:
        found = self._index["id", fold(student_id)]
        return [student for student in found if student.id == student_id] or found

    def by_email(self, email: str) -> list[Student]:
        return self._index["email", fold(email)]

    def by_canvas_id(self, number: str) -> list[Student]:
        return self._index["canvas", number]

    def by_name(self, name: str) -> list[Student]:
        return self._index["name", " ".join(words(name))]


def words(name: str) -> list[str]:
    """A name's words, sorted and without punctuation, since file names may reorder or drop it."""
    return sorted(re.sub(r"[^\w\s]", "", fold(name).replace("_", " ")).split())


def letters(name: str) -> str:
    """A name's letters and digits without accents, since Canvas runs them together."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", fold(name))))
