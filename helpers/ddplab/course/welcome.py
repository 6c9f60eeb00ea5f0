"""The notebook that `ddplab start` opens first, with its map of the installed lessons."""

import json
import re
from pathlib import Path
from urllib.parse import quote

from ddplab.course.outline import Outline, lesson_names, outline

NAME = "Welcome.ipynb"
TEMPLATE = Path(__file__).with_name("welcome.ipynb")


def notebook(lessons: Path) -> bytes:
    document = json.loads(TEMPLATE.read_bytes())
    outlines = filter(None, (outline(lessons / name) for name in lesson_names(lessons)))
    (cell,) = (cell for cell in document["cells"] if cell["id"] == "map")
    cell["source"] = "".join([*cell["source"], "\n\n", *map(_entry, outlines)])
    return json.dumps(document, indent=1).encode() + b"\n"


def _entry(lesson: Outline) -> str:
    title = re.sub(r"([][\\<>*$])", r"\\\1", lesson.title)
    link = f"- **[{title}]({quote(lesson.notebook)})**"
    return f"{link}: {lesson.summary}\n" if lesson.summary else f"{link}\n"
