"""Turning the site's sources into pages, with Sphinx, MyST-NB and the Furo theme.

This is also a Sphinx extension, which writes formulas as MathML: a browser draws that without a
script or a font from elsewhere.
"""

import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from docutils.nodes import SkipNode  # type: ignore[import-untyped]
from latex2mathml.converter import convert

from . import SiteError

if TYPE_CHECKING:
    from sphinx.application import Sphinx

_HERE = Path(__file__).parent
_SETTINGS = {
    "project": "ddplab",
    "html_title": "ddplab",
    "extensions": ["myst_nb", "website.render"],
    "exclude_patterns": ["handouts", "_static"],
    "nb_execution_mode": "off",
    "nb_ipywidgets_js": {},  # by default, they come from a CDN
    "nb_code_prompt_show": "Predict first, then show the output",
    "nb_code_prompt_hide": "Hide the output",
    "nb_render_image_options": {"alt": "The picture that this cell draws"},
    "myst_enable_extensions": ["colon_fence", "dollarmath"],
    "myst_dmath_allow_digits": False,
    "myst_heading_anchors": 4,
    "highlight_language": "text",
    "smartquotes": False,  # they would turn an option's two hyphens into a dash
    "suppress_warnings": ["misc.highlighting_failure", "myst.header"],
    "html_theme": "furo",
    "html_math_renderer": "mathml",
    "html_copy_source": False,
    "html_show_sourcelink": False,
    "html_show_copyright": False,
    "html_use_index": False,
    "html_static_path": ["_static", str(_HERE / "static")],
    "html_css_files": ["practice.css", "site.css"],
    "html_js_files": [
        ("practice-widget.js", {"defer": "defer"}),
        ("practice-page.js", {"defer": "defer"}),
    ],
}


def render(sources: Path, pages: Path) -> None:
    """Write the pages. Sphinx leaves its working files beside them. A warning is an error."""
    widget = files("ddplab.quiz")
    (sources / "_static").mkdir()
    (sources / "_static" / "practice.css").write_bytes((widget / "practice.css").read_bytes())
    # As text, since a page that is opened from a folder may not load a module's file.
    module = json.dumps((widget / "practice.js").read_text(encoding="utf-8"))
    (sources / "_static" / "practice-widget.js").write_text(f"const PRACTICE_MODULE = {module};\n")

    settings = [f"{name} = {value!a}" for name, value in _SETTINGS.items()]
    prelude = ["import sys", f"sys.path.append({str(_HERE.parent)!a})"]
    (sources / "conf.py").write_text("\n".join([*prelude, *settings]))
    options = ["--quiet", "--fail-on-warning", "--doctree-dir", pages.with_name("doctrees")]
    command = [sys.executable, "-m", "sphinx", *options, sources, pages]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        complaints = (done.stdout + done.stderr).replace(f"{sources}/", "")
        raise SiteError(f"Sphinx refused the pages.\n{complaints}")


def setup(app: "Sphinx") -> None:
    app.add_html_math_renderer("mathml", (_write_formula, None), (_write_formula, None))


def _write_formula(writer: Any, node: Any) -> None:
    display = "block" if node.tagname == "math_block" else "inline"
    writer.body.append(convert(node.astext(), display=display))
    raise SkipNode  # or its LaTeX would follow it
