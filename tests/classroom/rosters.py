"""Rosters as Canvas and Moodle export them, and a released course to import them into."""

import shutil
import zipfile

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.lms.students import enrolled
from tests.classroom.tiny_course import ddpgrade, tiny_course

CANVAS = """\
Student,ID,SIS User ID,SIS Login ID,Section,Quiz (5501),Current Score
,,,,,Manual Posting,
    Points Possible,,,,,24.00,(read only)
"01, Student",101,000451,student01,DDP 1,20.50,85.42
"02, Stüdent",102,000452,student02,DDP 1,,
"Student, Test",199,,0a1b2c3d4e5f,DDP 1,,
"""
MOODLE = """\
"First name","Last name","ID number",Institution,Department,"Email address","Course total (Real)"
Student,01,000451,,,student01@example.edu,20.50
Stüdent,02,000452,,,student02@example.edu,-
"""
PEOPLE = """\
First name,Last name,ID number,Email address
Wei,Li,wei,wei@example.edu
Li,Wei,li,li@example.edu
Cy,Cedar,cy,cy@example.edu
"""
WORKSHEET = """\
Identifier,Full name,Email address,Status,Grade,Maximum Grade,Last modified (submission)
Participant 71,Wei Li,wei@example.edu,"Submitted for grading - Extension granted until: \
Friday, 20 March 2026, 11:59 PM",,100.00,"Wednesday, 18 March 2026, 9:05 AM"
Participant 72,Li Wei,li@example.edu,Draft (not submitted),,100.00,"March 14, 2026, 11:05 PM"
Participant 73,Cy Cedar,cy@example.edu,No submission,80.00,100.00,-
"""

_released = None


def released_course(tmp_path, tmp_path_factory):
    """A copy of one course, since nbgrader takes seconds to create a gradebook."""
    global _released
    if _released is None:
        _released = tiny_course(tmp_path_factory.mktemp("released") / "course")
        assert ddpgrade(_released, "release").exit_code == 0
    return shutil.copytree(_released, tmp_path / "my course")


def enrol(course, content, *options):
    file = course / "roster.csv"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return ddpgrade(course, "roster", file.name, *options)


def students(course):
    return enrolled(Course.open(course))


def zipped(file, members):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file
