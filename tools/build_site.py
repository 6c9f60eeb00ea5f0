"""Build the lessons and the manual into a static site, with no solution, hidden test or key.

Every answer to a practice question is run on real ranks. The results are kept in .site-cache/, so
only the first build takes minutes. Nothing is downloaded, by the build or by its pages.
"""

import sys
from pathlib import Path
from typing import Annotated

import typer
from website import SiteError
from website.build import build

from ddplab.quiz import QuestionError

ROOT = Path(__file__).resolve().parents[1]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
def main(
    lessons: Annotated[
        list[str] | None, typer.Argument(help="Lessons, such as 03_samplers. By default, all.")
    ] = None,
    to: Annotated[
        Path, typer.Option(help="The site's folder. An earlier site there is replaced.")
    ] = ROOT / "site",
) -> None:
    build(ROOT, to, lessons or [], cache=ROOT / ".site-cache")
    print(f"Built the site. Open {to / 'index.html'}")


if __name__ == "__main__":
    try:
        app()
    except (SiteError, QuestionError, OSError) as error:
        sys.exit(str(error))
