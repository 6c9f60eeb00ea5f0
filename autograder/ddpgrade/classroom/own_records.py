"""The lines that end the nbgrader_config.py of a copy of a course: a sample's, or Gradescope's."""

# The copied settings, or the user's own, may name a real class's records by absolute paths.
OWN_RECORDS = """
# A copy of a course. These settings keep all its records in this folder.
import os

_here = os.path.dirname(os.path.abspath(__file__))
c.CourseDirectory.root = _here
c.CourseDirectory.db_url = "sqlite:///" + os.path.join(_here, "gradebook.db")
c.CourseDirectory.directory_structure = os.path.join(
    "{nbgrader_step}", "{student_id}", "{assignment_id}"
)
c.CourseDirectory.source_directory = "source"
c.CourseDirectory.release_directory = "notebooks"
c.CourseDirectory.submitted_directory = "submitted"
c.CourseDirectory.autograded_directory = "autograded"
c.CourseDirectory.feedback_directory = "feedback"
c.Exchange.root = os.path.join(_here, "exchange")
c.Exchange.cache = os.path.join(_here, "exchange-cache")
"""
