"""The notebook that `ddplab start` opens first, and its map of the course."""

import contextlib
import json
from pathlib import Path

from ddplab.course import atomic
from ddplab.course.lab import has_kernel
from ddplab.course.progress_views import progress_forms

NAME = "Welcome.ipynb"
TEMPLATE = Path(__file__).with_name("welcome.ipynb")

_MAP = "course-map"  # the id of the cell that calls `progress()`


def update_map(course: Path) -> None:
    """Store what the map's cell would show now as its output. No cell's text changes.

    An open notebook is left alone, or JupyterLab would ask which version to keep.
    """
    path = course / NAME
    # A Welcome that can't be read or written keeps its old map.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        notebook = json.loads(path.read_bytes())
        (cell,) = (c for c in notebook["cells"] if (c["id"], c["cell_type"]) == (_MAP, "code"))
        text, html = progress_forms(course, ".")
        data = {"text/plain": text, "text/html": html}
        outputs = [{"output_type": "display_data", "metadata": {}, "data": data}]
        if cell["outputs"] != outputs and not has_kernel(path):
            cell["outputs"] = outputs
            atomic.replace_file(path, json.dumps(notebook, indent=1).encode() + b"\n")
