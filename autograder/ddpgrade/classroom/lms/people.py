"""The students of a class, and finding one by what an LMS calls them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from ddpgrade.classroom.course import WILDCARDS, Course

_MAX_ID_BYTES = 128  # The width of nbgrader's column.


@dataclass(frozen=True)
class Person:
    """The fields of nbgrader's `Student`. `lms_user_id` is the number in Canvas's ID column."""

    id: str
    first_name: str = ""
    last_name: str = ""
    email: str = ""
    lms_user_id: str = ""

    @property
    def name(self) -> str:
        return f"{self.first_name} {self.last_name}".strip()

    def updated_by(self, other: "Person") -> "Person":
        return replace(self, **{field: value for field, value in asdict(other).items() if value})


def enrolled(course: Course) -> list[Person]:
    """Everyone in the gradebook, and everyone who has a folder in submitted/."""
    folders = course.folder("submitted").glob("[!.]*")
    people = {folder.name: Person(folder.name) for folder in folders if folder.is_dir()}
    with course.gradebook() as book:
        for student in book.students:
            details = (student.first_name, student.last_name, student.email, student.lms_user_id)
            people[student.id] = Person(student.id, *(detail or "" for detail in details))
    return [people[name] for name in sorted(people)]


def fold(text: str) -> str:
    # macOS takes accents apart in file names.
    return unicodedata.normalize("NFC", text).strip().casefold()


def unusable(student_id: str) -> str | None:
    """Why this can't be a student's id, which names their folder."""
    if len(student_id.encode(errors="replace")) > _MAX_ID_BYTES:
        return "is too long for an id"
    if student_id.startswith("."):
        return "starts with a dot, which would hide the student's folder"
    for character in student_id:
        if character in WILDCARDS or character in '/\\:"<>|' or not character.isprintable():
            return f"has {character!r}, which nbgrader can't have in a folder's name"
    return None


class Directory:
    """Each look-up gives all who match, so that the caller can tell nobody from several."""

    def __init__(self, people: Iterable[Person]) -> None:
        self.people = list(people)
        self._index: dict[tuple[str, str], list[Person]] = defaultdict(list)
        for person in self.people:
            keys = {
                "id": fold(person.id),
                "email": fold(person.email),
                "canvas": person.lms_user_id,
                "name": _words(person.name),
            }
            for kind, key in keys.items():
                if key:
                    self._index[kind, key].append(person)

    def by_id(self, student_id: str) -> list[Person]:
        found = self._index["id", fold(student_id)]
        return [person for person in found if person.id == student_id] or found

    def by_email(self, email: str) -> list[Person]:
        return self._index["email", fold(email)]

    def by_canvas_id(self, number: str) -> list[Person]:
        return self._index["canvas", number]

    def by_name(self, name: str) -> list[Person]:
        return self._index["name", _words(name)]


def _words(name: str) -> str:
    """A site may put the family name first, and file names lose punctuation."""
    return " ".join(sorted(re.sub(r"[^\w\s]", "", fold(name).replace("_", " ")).split()))
