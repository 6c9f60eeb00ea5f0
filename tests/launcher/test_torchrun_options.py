"""Replacing the word `torchrun` by `ddplab run`."""

import pytest
from torch.distributed.run import get_args_parser

from ddplab.commands import torchrun_options
from ddplab.commands.torchrun_options import ranks_per_node, separate

OURS = {"--nproc-per-node": True, "-m": False, "--module": False, "--nodes": True}
SPELLINGS = [
    (name, action.nargs != 0)
    for action in get_args_parser()._actions
    for name in action.option_strings
    if action.dest != "help"
]


@pytest.mark.parametrize(("name", "takes_value"), SPELLINGS)
def test_each_of_torchruns_options_is_taken_or_refused_by_name(name, takes_value):
    plain, value = name.replace("_", "-"), "0" if "rank" in name else "1"
    script = ["train.py", name, "its own"]
    for words in ([name, value], [f"{name}={value}"]) if takes_value else ([name],):
        if plain in ("--no-python", "--virtual-local-rank"):
            with pytest.raises(ValueError, match=f"{plain} can't be honoured"):
                separate([*words, *script], OURS)
        else:
            kept = [plain, value][: 1 + takes_value] if plain in OURS else []
            assert separate([*words, *script], OURS)[0] == [*kept, *script]


def test_values_are_kept_and_what_is_ignored_is_said():
    line = "--nnode 1:4 --nproc 3 --rdzv_id=7 --max-restarts 2 --local_ranks_filter 0,2 -r 0 x.py"
    words, options = separate(line.split(), OURS)
    assert words == ["--nproc-per-node", "3", "x.py"]
    assert (options.variables, options.shown) == ({"TORCHELASTIC_RUN_ID": "7"}, {0, 2})
    assert [note.split()[0] for note in options.notes] == ["--max-restarts"]


def test_the_number_of_ranks_follows_the_gpus(monkeypatch):
    monkeypatch.setattr(torchrun_options, "real_gpus", lambda: 0)
    assert ranks_per_node("gpu", 5) == ranks_per_node("auto", 5) == 5
    assert ranks_per_node("auto", None) == ranks_per_node("cpu", 99) <= 16
    with pytest.raises(ValueError, match="--simulated-gpus"):
        ranks_per_node("gpu", None)
