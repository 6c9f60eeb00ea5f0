"""What lesson 06 says about PyTorch, where no cell shows it."""

import re
import textwrap
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.constants import default_pg_timeout
from torch.nn.parallel import DistributedDataParallel as DDP

from ddplab import LaunchError, launch
from tests.masters.lessons import master

pytestmark = pytest.mark.lessons


def unit_model(**options):
    model = DDP(nn.Linear(1, 1, bias=False))
    nn.init.zeros_(model.module.weight)
    return model, torch.optim.SGD(model.parameters(), lr=1, **options)


def take_steps(model, optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        model(torch.ones(1)).sum().backward()
        optimizer.step()


def test_join_can_count_only_the_ranks_that_still_work():
    def train():
        model, optimizer = unit_model()
        with Join([model], divide_by_initial_world_size=False):
            take_steps(model, optimizer, 1 + 2 * dist.get_rank())
        return model.module.weight.item()

    assert launch(train).results == [-3, -3]


def test_join_does_not_answer_a_collective_of_ones_own():
    def train():
        model, optimizer = unit_model()
        with Join([model]):
            for _ in range(1 + dist.get_rank()):
                take_steps(model, optimizer, 1)
                dist.all_reduce(torch.zeros(7))

    with pytest.raises(LaunchError) as failure:
        launch(train, quiet=True)
    assert failure.value.kind == "mismatch"


def test_join_can_end_the_epoch_on_every_rank():
    def train():
        model, optimizer = unit_model()
        with pytest.raises(RuntimeError), Join([model], throw_on_early_termination=True):
            take_steps(model, optimizer, 2 + 3 * dist.get_rank())
        return model.module.weight.item()

    assert launch(train).results == [-2, -2]


def test_join_repairs_the_weights_but_not_the_momentum():
    def train():
        model, optimizer = unit_model(momentum=0.9)
        with Join([model]):
            take_steps(model, optimizer, 1 + 2 * dist.get_rank())
        after_join = model.module.weight.item()
        take_steps(model, optimizer, 1)
        return after_join, model.module.weight.item()

    first, second = launch(train, quiet=True).results
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_join_costs_all_reduces_in_every_step():
    def train(steps):
        model, optimizer = unit_model()
        with Join([model]):
            take_steps(model, optimizer, steps)

    def all_reduces(steps):
        return sum(call.op == "all_reduce" for call in launch(train, steps).trace[0])

    assert all_reduces(4) - all_reduces(3) > 1


def test_an_object_broadcast_changes_the_list_and_not_the_value():
    def share():
        value = [dist.get_rank()] * (1 + dist.get_rank())
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0], value

    assert launch(share).results == [([0], [0]), ([0], [1, 1])]


def test_gloo_waits_half_an_hour_and_a_new_group_does_not_inherit_a_timeout():
    def timeouts():
        dist.init_process_group("gloo", timeout=timedelta(seconds=50))
        groups = dist.group.WORLD, dist.new_group()
        return [group._get_backend(torch.device("cpu")).options._timeout for group in groups]

    assert default_pg_timeout == timedelta(minutes=30)
    assert launch(timeouts, init=False).results[0] == [timedelta(seconds=50), default_pg_timeout]


def test_a_rank_that_skips_a_new_group_gives_later_groups_another_name():
    def last_name(skips):
        if not (skips and dist.get_rank() == 1):
            dist.new_group([0])
        return dist.new_group([dist.get_rank()]).group_name

    assert len(set(launch(last_name, False, diagnose=False).results)) == 1
    assert len(set(launch(last_name, True, diagnose=False).results)) == 2


def test_a_swap_works_if_one_side_receives_first():
    def swap():
        mine, theirs = torch.tensor(dist.get_rank()), torch.tensor(-1)
        if dist.get_rank() == 0:
            dist.send(mine, dst=1)
            dist.recv(theirs, src=1)
        else:
            dist.recv(theirs, src=0)
            dist.send(mine, dst=0)
        return theirs.item()

    assert launch(swap).results == [1, 0]


def test_all_ranks_make_a_group_that_only_its_members_use():
    def add():
        pair, tensor = dist.new_group([0, 1]), torch.ones(1)
        if dist.get_rank() in (0, 1):
            dist.all_reduce(tensor, group=pair)
        return tensor.item()

    assert launch(add, world_size=3).results == [2, 2, 1]


# The hunt. These tests edit the lesson's own program with the code of its own clues.
IN_EACH_EPOCH = "        sampler.set_epoch(epoch)\n"
BEFORE_THE_SCORE = "        score = board.balanced_accuracy()\n"
AT_THE_END = "\n\nlaunch(hunt"


def cell_with(words: str) -> str:
    (source,) = (cell.source for cell in master("06_debugging").cells if words in cell.source)
    return source


def code_in_fold(title: str) -> str:
    pattern = rf"(?s)<summary><b>{title}.*?```python\n(.*?)```"
    return re.search(pattern, cell_with("<b>Clue 1"))[1]


def program_with(code: str, before: str, indent: int = 8) -> str:
    program = cell_with("def hunt(")
    assert program.count(before) == 1
    return program.replace(before, textwrap.indent(code, " " * indent) + before)


def outputs_of(program: str) -> list[str]:
    """What each rank prints when `program` takes the place of the hunt's cell."""
    names = {"__name__": "__main__"}
    for words in ("import faulthandler", "def total(", "def agree("):
        exec(cell_with(words), names)
    definitions, call = program.rsplit("\n", 1)
    exec(definitions, names)
    return eval(call, names).output


def test_the_hunts_stack_dump_shows_rank_1_ahead_in_a_forward_pass():
    program = program_with(code_in_fold("Clue 1"), IN_EACH_EPOCH)
    dumps = [output.rpartition("Timeout (")[2] for output in outputs_of(program)]
    frames = [re.findall(r"line (\d+) in train_classifier", dump) for dump in dumps]
    scoring, forward = "score = board.balanced_accuracy()", "outputs = model(inputs)"
    lines = [program.splitlines()[int(number) - 1].strip() for (number,) in frames]
    assert lines == [scoring, forward, scoring]
    assert ["in balanced_accuracy" in dump for dump in dumps] == [True, False, True]
    assert "in _sync_buffers" in dumps[1]


def test_the_hunts_flight_recorder_shows_a_broadcast_in_place_of_the_ninth_total():
    outputs = outputs_of(program_with(code_in_fold("Clue 2"), AT_THE_END, indent=4))
    calls = [re.findall(r"gloo:(.*)", output) for output in outputs]
    since_gradients = [own[own.index("all_reduce [[197]]") + 1 :] for own in calls]
    total, buffers = "all_reduce [[]]", "broadcast [[32]]"
    assert since_gradients == [[total] * 9, [*[total] * 8, buffers], [total] * 9]


def test_the_hunts_checksum_shows_that_rank_1_lacks_class_0_in_the_third_epoch():
    outputs = outputs_of(program_with(code_in_fold("Clue 3"), BEFORE_THE_SCORE))
    for rank, output in enumerate(outputs):
        assert re.findall(r"(?m)^\d .*", output) == [
            "1 True [0, 1, 2, 3, 4]",
            "2 True [0, 1, 2, 3, 4]",
            "3 False [1, 2, 3, 4]" if rank == 1 else "3 False [0, 1, 2, 3, 4]",
        ]


def test_every_rank_of_the_hunt_passes_a_monitored_barrier_before_the_third_score():
    code = 'dist.monitored_barrier()\nprint("passed in epoch", epoch)\n'
    for output in outputs_of(program_with(code, BEFORE_THE_SCORE)):
        assert output.endswith("passed in epoch 3\ngave up waiting")


def test_the_hunts_rare_class_has_six_samples_and_its_repair_finishes_every_epoch():
    program = program_with("print(int((dataset.tensors[1] == 0).sum()))\n", "    previous = 0\n", 4)
    repair = code_in_fold("Show the solution").strip()
    outputs = outputs_of(program.replace("for label in sorted(self.seen):", repair))
    epochs = "\n".join(f"epoch {epoch} is done" for epoch in range(1, 6))
    assert outputs == [f"6\n{epochs}", "6", "6"]
