"""nbgrader's settings for this course, read by `nbgrader`, Formgrader and `ddpgrade` alike."""

import zmq
from jupyter_client import KernelManager
from nbgrader.converters import GenerateAssignment
from nbgrader.preprocessors import SaveCells

from ddplab.course import activate

# `.venv/bin/nbgrader` needs `alembic` on PATH to create a gradebook, and lessons need `torchrun`.
activate()

c = get_config()  # noqa: F821

c.CourseDirectory.course_id = "ddplab"
c.CourseDirectory.release_directory = "notebooks"

# A check starts several groups of ranks, and gives up by itself well before this.
c.Execute.timeout = 180

# Where this is possible and not done, ipykernel prints a warning for every notebook.
if zmq.has("curve") and hasattr(KernelManager, "transport_encryption"):
    c.KernelManager.transport_encryption = "auto"

# docs/grading.md describes these, and the limits that c.Sandbox sets.
ours = "ddpgrade.classroom.preprocessors"
c.GenerateAssignment.preprocessors = [
    f"{ours}.SaveCellsAtAnyTime" if step is SaveCells else step
    for step in GenerateAssignment.preprocessors.default()
]
c.Autograde.sanitize_preprocessors = [f"{ours}.SetAside"]
c.Autograde.autograde_preprocessors = [
    f"{ours}.GradeSubmission",
    "nbgrader.preprocessors.AssignLatePenalties",
]
c.ExchangeFactory.collect = "ddpgrade.classroom.lms.nbgrader_collect.Collect"
c.GenerateFeedback.exporter_class = "ddpgrade.classroom.feedback.FeedbackExporter"
