"""The wheel and the sdist, and the course installed away from its checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from tests.masters.lessons import (
    LESSONS,
    REPOSITORY,
    answers,
    code_cells,
    grade_id,
    leaked,
    master,
    readable,
)

pytestmark = pytest.mark.slow


def run(*command, cwd=None, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("clone") / "ddplab"
    shutil.copytree(REPOSITORY, folder, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache"))
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "--no-gpg-sign", "-m", "All"]):
        run(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", folder, clone)
    return folder


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """One new environment for both installs, since its dependencies take most of the time."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    if index := os.environ.get("TORCH_INDEX"):
        install(folder / "bin", "--no-deps", "--index-url", index, "torch")
    yield folder / "bin"
    shutil.rmtree(folder)  # Over a gigabyte, and pytest would keep three of them.


def install(scripts, *arguments):
    run(scripts / "pip", "install", "--constraint", REPOSITORY / "constraints.txt", *arguments)


def contents(archive):
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            return {name: wheel.read(name) for name in wheel.namelist()}
    with tarfile.open(archive) as sdist:
        return {f.name.partition("/")[2]: sdist.extractfile(f).read() for f in sdist if f.isfile()}


@pytest.mark.parametrize(
    ("pattern", "lessons", "folders"),
    [
        ("*.whl", "ddplab/lessons", {"ddplab", "ddpgrade"}),
        ("*.tar.gz", "notebooks", {"helpers", "autograder", "notebooks"}),
    ],
)
def test_an_archive_holds_the_student_notebooks_and_no_secret(dist, pattern, lessons, folders):
    (archive,) = dist.glob(pattern)
    files = contents(archive)

    top = {name.partition("/")[0] for name in files if "/" in name and ".dist-info" not in name}
    assert top == folders
    notebooks = {name: content for name, content in files.items() if name.endswith(".ipynb")}
    assert notebooks.pop("ddplab/course/welcome.ipynb", None) or notebooks.pop(
        "helpers/ddplab/course/welcome.ipynb"
    )
    assert notebooks == {
        f"{lessons}/{path.parent.name}/{path.name}": path.read_bytes()
        for path in REPOSITORY.glob("notebooks/*/*.ipynb")
    }
    for lesson in LESSONS:
        notebook = master(lesson)
        for name, content in files.items():
            # A later lesson may show, as given code, what an earlier one asked for.
            if not name.startswith(lessons) or name.startswith(f"{lessons}/{lesson}/"):
                assert leaked(notebook, readable(name, content)) == [], f"{name} gives these away"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_elsewhere_it_starts_and_checks_an_exercise(
    origin, clone, dist, scripts, tmp_path
):
    run(scripts / "pip", "uninstall", "--yes", "ddplab")
    install(scripts, next(dist.glob("*.whl")) if origin == "wheel" else f"git+{clone.as_uri()}")
    env = {name: value for name, value in os.environ.items() if name != "JUPYTER_PATH"}
    env["PATH"] = os.pathsep.join([str(scripts), os.defpath])

    run(scripts / "ddplab", "start", "--no-lab", cwd=tmp_path, env=env)
    copied = sorted(path.name for path in (tmp_path / "ddp-course").glob("[!.]*"))
    assert copied == [*LESSONS, "Welcome.ipynb"]

    # The lesson up to its first check, which fails; then the answer, and the check again.
    lesson = LESSONS[0]
    path = tmp_path / "ddp-course" / lesson / f"{lesson}.ipynb"
    notebook = nbformat.read(path, 4)
    name, answer = next(item for item in answers(master(lesson)).items() if item[0][:2] != "q_")
    check = next(cell for cell in notebook.cells if grade_id(cell) == f"{name}_visible")
    again = [answer, check.source, "import ddplab\nprint(ddplab.__file__)"]
    notebook.cells[notebook.cells.index(check) + 1 :] = map(new_code_cell, again)
    nbformat.write(notebook, path)
    run(scripts / "jupyter-execute", "--allow-errors", "--inplace", path, cwd=path.parent, env=env)

    *_, unsolved, _, solved, where = code_cells(nbformat.read(path, 4))
    assert [output.ename for output in unsolved.outputs if "ename" in output] == ["CheckFailed"]
    assert solved.outputs and not [output for output in solved.outputs if "ename" in output]
    assert where.outputs[0].text.startswith(str(scripts.parent))
