"""`python -m ddplab.record`: run a script as one rank of a real job, and record it to a file.

    torchrun --nproc-per-node=8 -m ddplab.record --to records train.py --epochs 3

`ddplab explain records` then diagnoses the job. docs/recording.md is the manual.
"""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from ddplab.recording.as_main import hide_our_frames, run_as_main
from ddplab.recording.identity import identity
from ddplab.recording.session import Recording

USAGE = """\
usage: torchrun [OPTIONS] -m ddplab.record --to DIR (SCRIPT | -m MODULE) [ARGS]...
       srun python -m ddplab.record --to DIR (SCRIPT | -m MODULE) [ARGS]...

Runs the script, and records each rank to a file in DIR, for `ddplab explain DIR`."""


class Command(NamedTuple):
    folder: Path
    target: str
    is_module: bool
    args: list[str]


def parse(words: list[str]) -> Command:
    """Whatever follows the script is the script's, even `--`, which argparse would remove."""
    if words and words[0].startswith("--to="):
        words = [*words[0].split("=", 1), *words[1:]]
    match words:
        case ["--to", folder, "-m", module, *args] if folder:
            return Command(Path(folder), module, True, args)
        case ["--to", folder, script, *args] if folder and not script.startswith("-"):
            if not os.path.exists(script):
                raise ValueError(f"There is no script {script!r}.")
            return Command(Path(folder), script, False, args)
    raise ValueError(f"Give --to DIR first, and then the script.\n{USAGE}")


def main() -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):
        return print(USAGE)
    try:
        command = parse(sys.argv[1:])
        if sys.platform == "win32":
            raise ValueError("Recording needs Linux or macOS. On Windows, use WSL.")
        recording = Recording(command.folder, identity(os.environ))
    except (ValueError, OSError) as error:
        reason = f"Can't record there: {error}" if isinstance(error, OSError) else error
        print(f"ddplab.record: {reason}", file=sys.stderr)
        sys.exit(2)
    try:
        run_as_main(command.target, command.is_module, command.args)
    except BaseException as error:
        recording.script_raised(error)
        if not isinstance(error, SystemExit):
            hide_our_frames()
        raise


if __name__ == "__main__":
    main()
