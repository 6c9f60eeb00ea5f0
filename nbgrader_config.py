"""nbgrader's settings for this course, read by `nbgrader`, Formgrader and `ddpgrade` alike."""

import zmq
from jupyter_client import KernelManager
from nbgrader.converters import GenerateAssignment
from nbgrader.preprocessors import SaveCells

from ddpgrade.classroom.gradebook.formgrader import show_penalties
from ddpgrade.classroom.term.nbgrader_times import set_up_nbgrader
from ddplab.course import activate

# `.venv/bin/nbgrader` needs `alembic` on PATH to create a gradebook, and lessons need `torchrun`.
activate()
# nbgrader reads a misspelt zone as UTC, and knows nothing of term.toml. See docs/term.md.
set_up_nbgrader(__file__)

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
c.GenerateAssignment.preprocessors = [f"{ours}.SetPoints"] + [
    f"{ours}.SaveCellsAtAnyTime" if step is SaveCells else step
    for step in GenerateAssignment.preprocessors.default()
]
c.Autograde.exporter_class = f"{ours}.SoleGrader"
c.Autograde.sanitize_preprocessors = [f"{ours}.SetAside"]
c.Autograde.autograde_preprocessors = [f"{ours}.GradeSubmission"]
c.ExchangeFactory.collect = "ddpgrade.classroom.lms.nbgrader_collect.Collect"

# With these, nbgrader's commands and Formgrader give the scores that docs/scores.md describes.
c.GenerateFeedback.exporter_class = "ddpgrade.classroom.feedback.FeedbackExporter"
c.GenerateFeedback.force = True
c.ExchangeFactory.release_feedback = "ddpgrade.classroom.feedback.ReleaseFreshFeedback"
c.ExportApp.plugin_class = "ddpgrade.classroom.gradebook.nbgrader_export.ScoreExport"
show_penalties()
