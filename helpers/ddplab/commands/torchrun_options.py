"""torchrun's options, as `ddplab run` takes them: each is honoured, ignored or refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ddplab.launcher.arguments import MAX_WORLD_SIZE
from ddplab.launcher.capacity import capacity, real_gpus

_RECORD = (
    "ddplab run uses only this machine. --nodes N pretends that it is several. On real ones, run "
    "`torchrun ... -m ddplab.record --to DIR SCRIPT`, and then `ddplab explain DIR`."
)
_VARIABLES = {
    "--master-addr": "MASTER_ADDR",
    "--master-port": "MASTER_PORT",
    "--rdzv-id": "TORCHELASTIC_RUN_ID",
    "--role": "ROLE_NAME",
}
# They arrange how torchrun's agents meet and run, which a script can't tell.
_HARMLESS = (
    *("--standalone", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-conf", "--local-addr"),
    *("--monitor-interval", "--start-method", "--run-path", "--event-log-handler"),
    *("--signals-to-handle", "--shutdown-timeout"),
)
_LOGGING = (
    *("--log-dir", "--redirects", "--tee", "--logs-specs"),
    *("--duplicate-stdout-filters", "--duplicate-stderr-filters"),
)
_IGNORED = {
    **dict.fromkeys(_LOGGING, "the ranks' output goes to stdout, and to no file"),
    "--max-restarts": "the first failure is explained, and nothing is restarted",
    "--numa-binding": "the ranks are bound to no cores",
}
_REFUSED = {
    "--no-python": "ddplab watches a rank from inside Python. Give it the Python script itself.",
    "--virtual-local-rank": "ddplab leaves every GPU visible to every rank.",
}
_FLAGS = ("--standalone", "--run-path", "--no-python", "--virtual-local-rank")
_SHORT = {"-r": "--redirects", "-t": "--tee"}
OPTIONS = (
    *("--nnodes", "--node-rank", "--local-ranks-filter"),
    *(*_VARIABLES, *_HARMLESS, *_IGNORED, *_REFUSED),
)


@dataclass
class TorchrunOptions:
    """What those of torchrun's options ask for that `ddplab run` doesn't have itself."""

    variables: dict[str, str] = field(default_factory=dict)
    shown: set[int] | None = None  # the local ranks whose output is shown
    notes: list[str] = field(default_factory=list)

    def take(self, name: str, value: str) -> None:
        if name in _REFUSED:
            raise ValueError(f"{name} can't be honoured: {_REFUSED[name]}")
        if name in ("--nnodes", "--node-rank"):
            least, *_ = _numbers(name, value, ":")
            if least != (1 if name == "--nnodes" else 0):
                raise ValueError(f"{name} {value} can't be honoured: {_RECORD}")
        elif name == "--local-ranks-filter":
            self.shown = set(_numbers(name, value, ",")) if value else None
        elif name == "--master-port" and not (value.isdecimal() and int(value) < 65536):
            raise ValueError(f"{name} must be from 0 to 65535, not {value!r}.")
        elif name in _VARIABLES:
            self.variables[_VARIABLES[name]] = value
        elif name in _IGNORED and value != "0":
            self.notes.append(f"{name} is ignored: {_IGNORED[name]}.")


def _numbers(name: str, value: str, separator: str) -> list[int]:
    try:
        return [int(part) for part in value.split(separator)]
    except ValueError:
        raise ValueError(f"{name} needs whole numbers, not {value!r}.") from None


def separate(words: Sequence[str], ours: Mapping[str, bool]) -> tuple[list[str], TorchrunOptions]:
    """The command line without torchrun's options, and those. The script's own are left alone.

    `ours` has the command's own options, and whether each takes a value.
    """
    rest, kept, options = list(words), [], TorchrunOptions()
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        if word.startswith("--"):
            written, has_value, value = word.partition("=")
        else:
            written, has_value, value = word[:2], word[2:], word[2:].removeprefix("=")
        name = _full_name(written, [*ours, *OPTIONS])
        if name is None:
            kept.append(word)  # for the parser to refuse
            continue
        takes_value = ours.get(name, name not in _FLAGS)
        if has_value and not takes_value:
            raise ValueError(f"{name} takes no value.")
        if takes_value and not has_value:
            if not rest:
                raise ValueError(f"{name} needs a value.")
            value = rest.pop(0)
        if name in ours:
            kept += [name, value] if takes_value else [name]
        else:
            options.take(name, value)
    return kept + rest, options


def _full_name(written: str, names: Sequence[str]) -> str | None:
    """As for torchrun, `_` may stand for `-`, and the beginning of a name for all of it."""
    name = _SHORT.get(written, written.replace("_", "-"))
    if name in names:
        return name
    longer = [known for known in names if name.startswith("--") and known.startswith(name)]
    return longer[0] if len(longer) == 1 else None


def ranks_per_node(value: str, simulated_gpus: int | None) -> int:
    """The number that `--nproc-per-node` stands for."""
    if value.isdecimal():
        return int(value)
    if value not in ("gpu", "cpu", "auto"):
        raise ValueError(f"--nproc-per-node takes a number, gpu, cpu or auto, not {value!r}.")
    gpus = 0 if value == "cpu" else simulated_gpus or real_gpus()
    if value == "gpu" and not gpus:
        raise ValueError(
            "--nproc-per-node gpu finds no GPU on this machine. Add --simulated-gpus N to run the "
            "script on N simulated ones."
        )
    return gpus or min(capacity().cores, MAX_WORLD_SIZE)
