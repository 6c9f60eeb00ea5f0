"""Functions and classes that exist only in a kernel."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from jupyter_core.utils import ensure_event_loop

from tests.kernels import kernel_in


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernel_in(tmp_path_factory.mktemp("notebook")) as kernel:
        reply = kernel.run(
            "import io, threading, time, warnings\n"
            "import torch, torch.distributed as dist\n"
            "from ddplab import launch"
        )
        assert reply.error == ""
        yield kernel


def test_an_error_names_the_cell_and_line_once_with_no_frames_of_ours(kernel):
    defined = kernel.run("def divide(n):\n    return 1 / n")
    count = defined.of("execute_input")[0]["execution_count"]
    reply = kernel.run(
        "def main():\n    divide(dist.get_rank() - 1)\n    dist.barrier()\n"
        "launch(main, world_size=3)"
    )
    assert reply.error.splitlines() == [
        "LaunchError: Rank 1 raised ZeroDivisionError: division by zero",
        f"  rank 1  at           Cell {count}, line 2  return 1 / n",
        f"          called from  Cell {count + 1}, line 2  divide(dist.get_rank() - 1)",
    ]
    assert reply.stream("stderr") == ""


def test_a_warning_names_the_cell(kernel):
    reply = kernel.run("launch(lambda: warnings.warn('careful'), world_size=1)")
    assert re.match(r"\[rank 0\] Cell \d+:1: UserWarning: careful\n.*launch\(lambda", reply.text)
    assert reply.stream("stderr") == ""


def test_a_returned_instance_leaves_the_kernels_class_alone(kernel):
    reply = kernel.run(
        "factor = 1\n"
        "class Box:\n    mark = 'kernel'\n    def get(self): return factor\n"
        "def make():\n    Box.mark = 'rank'\n    return Box()\n"
        "box = launch(make).results[0]\n"
        "factor = 2\n"
        "print(type(box) is Box, Box.mark, box.get())"
    )
    assert reply.text == "True kernel 2\n"


@pytest.mark.parametrize("workers", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_plain_pickle_and_loader_workers_find_notebook_classes(kernel, workers):
    reply = kernel.run(f"""
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 3
    def __getitem__(self, i): return i * i

def main():
    torch.save(Squares(), file := io.BytesIO())
    file.seek(0)
    dist.all_gather_object(gathered := [None], torch.load(file, weights_only=False))
    loader = torch.utils.data.DataLoader(
        gathered[0], batch_size=3, num_workers=1, multiprocessing_context={workers!r}
    )
    return type(gathered[0]) is Squares, next(iter(loader)).tolist()

print(launch(main, world_size=1).results)""")
    assert reply.text + reply.error == "[(True, [0, 1, 4])]\n"


def test_an_unpicklable_global_is_named(kernel):
    reply = kernel.run("lock = threading.Lock()\ndef train(): return lock\nlaunch(train)")
    assert "The global `lock`, which `train` uses, can't be sent" in reply.of("error")[0]["evalue"]


def test_the_notebooks_exit_ends_only_the_rank(kernel):
    assert "exited with code 0" in kernel.run("launch(lambda: exit())").error
    assert kernel.run("print('alive')").text == "alive\n"


LONG_RUN = "def slow():\n    print('epoch 1')\n    time.sleep(2.5)\nlaunch(slow)"


def test_a_long_run_shows_progress_and_then_removes_it(kernel):
    reply = kernel.run(LONG_RUN, watched=True)
    updates = [content["data"] for content in reply.of("update_display_data")]
    # Any of them: by the last, one rank may have returned.
    assert any(re.search(r"\[rank 1\] running +epoch 1", u["text/plain"]) for u in updates[:-1])
    assert updates[-1] == {}


@pytest.mark.slow
def test_batch_runners_get_no_progress(kernel):
    reply = kernel.run(LONG_RUN)
    assert reply.of("update_display_data") == []
    assert reply.text == "[rank 0] epoch 1\n[rank 1] epoch 1\n"


@pytest.mark.slow
def test_eight_kernels_launch_at_once(tmp_path):
    """Each starts its server and its ranks in the same instant, and gets its own results."""
    together = threading.Barrier(8, timeout=180)

    def student(number):
        # Jupyter's client gives each thread an event loop, and never closes it.
        with closing(ensure_event_loop()), kernel_in(tmp_path) as kernel:
            kernel.run(
                "import torch\nfrom ddplab import launch\n"
                "def total(value):\n    torch.distributed.all_reduce(x := torch.tensor(value))\n"
                "    return int(x)"
            )
            together.wait()
            reply = kernel.run(f"for _ in range(10): print(launch(total, {number}).results)")
            return reply.text + reply.error

    with ThreadPoolExecutor(8) as pool:
        shown = list(pool.map(student, range(8)))
    assert shown == [f"[{2 * number}, {2 * number}]\n" * 10 for number in range(8)]
