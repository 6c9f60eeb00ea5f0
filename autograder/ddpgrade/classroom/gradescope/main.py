"""What `run_autograder` starts. It outlives the grading process, so there are always results."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from ddpgrade.classroom.gradescope import container
from ddpgrade.classroom.gradescope.results import Cause, Results, encode, not_graded
from ddplab.course.atomic import replace_file
from ddplab.launcher.processes import kill_tree, python_running

# In Gradescope's smallest container, right answers would fail. The next has 1.5 GB.
_LEAST_MEMORY = 1_400_000_000
_SPARE_SECONDS = 30  # of Gradescope's timeout, to start in and to write the results in
_LARGER = "Choose a larger container under Autograder Settings, and regrade."


def main() -> None:
    parser = argparse.ArgumentParser(prog="run_autograder")
    parser.add_argument("lesson")
    parser.add_argument("minutes", type=float)
    parser.add_argument("--self-test", action="store_true", help="Grade the master instead.")
    options = parser.parse_args()
    if options.self_test:
        master = container.COURSE / "source" / options.lesson
        sys.exit(_self_test(supervise(options.lesson, master, options.minutes)))
    results = supervise(options.lesson, container.SUBMISSION, options.minutes)
    replace_file(container.RESULTS, encode(results))


def supervise(lesson: str, submission: Path, minutes: float) -> Results:
    """Grade in a process of its own, and account for it if it runs out of time or memory."""
    if (limit := container.memory_limit()) and limit < _LEAST_MEMORY:
        small = f"The container has {limit >> 20} MB, which is too little for PyTorch's ranks."
        return not_graded(Cause.MEMORY, small, for_instructor=f"{small} {_LARGER}")

    kills = container.memory_kills()
    with tempfile.TemporaryDirectory(dir=container.ROOT) as folder:
        output = Path(folder, "results.json")
        arguments = map(str, (lesson, submission, Path(folder, "course"), output))
        command = python_running(f"{__package__}.grade:main", *arguments)
        code = _run(command, 60 * minutes - _SPARE_SECONDS)

        # The process that was killed may have been a right answer's, so no score is trusted.
        if container.memory_kills() > kills:
            killed = "Linux killed a process, as the container's memory was full."
            return not_graded(Cause.MEMORY, for_instructor=f"{killed} {_LARGER}")
        if code is None:
            advice = (
                f"Grading was stopped before the timeout of {minutes:g} minutes. For more, raise "
                "the Autograder Timeout, write the zip again with --minutes, and regrade."
            )
            return not_graded(Cause.TIME, for_instructor=advice)
        if not output.exists():
            ended = f"The grading process ended with code {code}. See the autograder's output."
            return not_graded(Cause.AUTOGRADER, for_instructor=ended)
        return json.loads(output.read_bytes())


def _run(command: list[str], seconds: float) -> int | None:
    """The command's exit code, or None if it had to be stopped."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        with contextlib.suppress(OSError):  # if memory runs out, Linux is to spare this process
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("500")
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            kill_tree([psutil.Process(process.pid)])
            return None


def _self_test(results: Results) -> str | None:
    """Print how the master did. Returns the reason to fail the image's build, if there is one."""
    for test in results["tests"]:
        print(f"{test['name']}: {test['output']}")
    if all(test.get("status") != "failed" for test in results["tests"]):
        print(f"The master passes. Set Autograder Points to {results['score']:g}.")
    elif results["extra_data"].get("cause") in (Cause.TIME, Cause.MEMORY):
        # The machine that builds the image isn't the container that the instructor chose.
        print("The master could not be tried here. Upload it with Test Autograder.")
    else:
        return "The master doesn't pass in this image, so no student's work could."
    return None


if __name__ == "__main__":
    main()
