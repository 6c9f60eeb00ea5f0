"""Which notebook is graded, wherever the student left it. None is run here."""

import itertools
import zipfile

import pytest

from ddpgrade.classroom.autograde.autograder import Autograder
from ddpgrade.classroom.autograde.find_notebook import MOST_ZIPPED_FILES, choose, unpack
from ddpgrade.classroom.autograde.submission import digest, handed_in
from ddpgrade.classroom.course import Course, NotGraded
from ddpgrade.classroom.release.generate import register
from tests.classroom.mishaps import edit
from tests.classroom.tiny_course import LESSON, MASTER, RIGHT, hand_in, ready_course, save

NOTEBOOK = f"{LESSON}.ipynb"
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def autograder(tmp_path_factory):
    root = ready_course(tmp_path_factory.mktemp("find") / "course")
    save(root, MASTER, "02_more")
    course = Course.open(root)
    register(course, LESSON)
    return Autograder.of(course, LESSON, every_cell=False)


class Student:
    """Has handed in an untouched notebook, and holds a solved one."""

    def __init__(self, autograder, scratch):
        self.autograder, self.scratch, self.id = autograder, scratch, f"s{next(NUMBERS)}"
        self.solved = self.hand_in(RIGHT).read_text()
        self.folder = self.hand_in({}).parent

    def hand_in(self, answers):
        return hand_in(self.autograder.course.root, self.id, answers)

    def zip(self, files, name="work.zip"):
        with zipfile.ZipFile(self.folder / name, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, content in files.items():
                archive.writestr(member, content)

    def files(self):
        return handed_in(self.autograder.course, LESSON, self.id)

    def chosen(self):
        files = unpack(self.files(), self.scratch, 2, self.autograder.course.layout.ignore)
        name, recovered = choose(files, self.autograder.references[0], [])
        self.notes, self.beside = "\n".join(recovered.notes), set(map(str, files.beside(name)))
        return str(name)


@pytest.fixture
def student(autograder, tmp_path):
    return Student(autograder, tmp_path)


def test_one_folder_up(student):
    (student.folder / "data.txt").touch()
    before = digest(student.files())
    (student.folder.parent / f"Copy of {NOTEBOOK}").write_text(student.solved)
    assert (student.chosen(), student.beside) == (f"../Copy of {NOTEBOOK}", {"data.txt"})
    assert digest(student.files()) != before


@pytest.mark.parametrize("name", ["work.zip", "../Work.ZIP", f"{NOTEBOOK}.zip"])
def test_in_a_zip_as_people_make_them(student, name):
    older = student.solved.replace("2 * x", "x")
    files = {
        f"mine\\{NOTEBOOK}": student.solved,
        "mine/helper.py": "",
        f"mine/.ipynb_checkpoints/{LESSON}-checkpoint.ipynb": older,
        f"__MACOSX/mine/._{NOTEBOOK}": "\0",
        "mine/../../outside.py": "",
        "/absolute.ipynb": older,
    }
    student.zip(files, name)
    assert student.chosen() == f"{name}/mine/{NOTEBOOK}"
    assert student.beside - {name} == {"helper.py"}


def test_answers_in_the_lessons_folder_come_first(student):
    student.hand_in({"double": "double = abs"}).rename(student.folder / "mine.ipynb")
    student.zip({NOTEBOOK: student.solved})
    (student.folder / "broken.zip").write_text("no zip")
    assert student.chosen() == "mine.ipynb"
    assert f"other answers in work.zip/{NOTEBOOK}" in student.notes


def test_another_lessons_notebook_is_never_taken(student):
    before = digest(student.files())
    (student.folder.parent / "Copy of 02_more.ipynb").write_text(student.solved)
    (student.folder.parent / "link.ipynb").symlink_to(student.autograder.course.master(LESSON))
    assert digest(student.files()) == before
    student.zip({"a.ipynb": student.solved.replace("double", "half").replace("q_fruit", "q_tree")})
    assert student.chosen() == NOTEBOOK


def test_nor_is_one_that_only_names_its_cells_alike(student):
    def reword(cells):
        for cell in cells:
            cell["source"] = "# Another lesson\n" + "".join(cell["source"])

    (other := student.folder.parent / "Untitled.ipynb").write_text(student.solved)
    edit(other, reword)
    with pytest.raises(NotGraded, match="may be another lesson's"):
        student.chosen()


@pytest.mark.parametrize(
    ("others", "reason"),
    [
        ({"zeros": bytes(2 << 20)}, "c.Sandbox.disk_mb"),
        (dict.fromkeys(map(str, range(MOST_ZIPPED_FILES)), ""), "more than 2000 files"),
    ],
)
def test_a_zip_past_a_limit_is_not_unpacked_and_gives_no_zero(student, others, reason):
    student.zip({NOTEBOOK: student.solved} | others)
    with pytest.raises(NotGraded, match=reason):
        student.chosen()
    assert not list(student.scratch.iterdir())


def test_a_damaged_zip_gives_no_zero(student):
    (student.folder / "work.zip").write_text("half of a download")
    with pytest.raises(NotGraded, match=r"work\.zip can't be unpacked"):
        student.chosen()
