"""`%%ranks`."""

import re

import pytest


def test_the_cell_is_a_script_with_copies_of_the_globals_it_uses(kernel):
    kernel.run("base, rate, lock = 10, 1, threading.Lock()\ndef scaled(): return base * rate")
    reply = kernel.run(
        "%%ranks 3\n"
        "from operator import *\n"
        "rate = dist.get_rank()\n"
        "base += 1\n"
        "if __name__ == '__main__':\n"
        "    print([add(scaled(), n) for n in (0, rate)])"
    )
    assert reply.text + reply.error == "[rank 0] [0, 0]\n[rank 1] [11, 12]\n[rank 2] [22, 24]\n"
    assert kernel.run("print(base, rate)").text == "10 1\n"


def test_the_cells_classes_and_the_notebooks_can_be_pickled_between_ranks(kernel):
    kernel.run("class Outer: pass")
    reply = kernel.run(
        "%%ranks 2\nimport dataclasses\n@dataclasses.dataclass\nclass Inner:\n    rank: 'int'\n"
        "dist.all_gather_object(both := [0, 0], (Inner(dist.get_rank()), Outer()))\n"
        "print(both[1][0], type(both[1][1]) is Outer)"
    )
    assert reply.text + reply.error == "[rank 0] Inner(rank=1) True\n[rank 1] Inner(rank=1) True\n"


def test_a_submodule_imported_in_the_notebook_is_there(kernel):
    kernel.run("import wsgiref.headers")
    reply = kernel.run("%%ranks 1\nprint(wsgiref.headers.Headers.__name__)")
    assert reply.text + reply.error == "[rank 0] Headers\n"


def test_a_global_that_cannot_travel_is_named_unless_the_cell_makes_its_own(kernel):
    kernel.run("lock = threading.Lock()")
    assert "The global `lock`" in kernel.run("%%ranks 1\nprint(lock)").error
    assert kernel.run("%%ranks 1\nlock = 3\nprint(lock)").text == "[rank 0] 3\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 / dist.get_rank()", "ZeroDivisionError"),
        ("if dist.get_rank(): dist.barrier()", "Deadlock"),
        ("x = = 1", "SyntaxError"),
        ("%time 1", "plain Python"),
    ],
)
def test_an_error_names_the_cells_own_line_and_no_other(kernel, line, cause):
    reply = kernel.run(f"%%ranks 2\nfine = 1\n\n{line}")
    count = reply.of("execute_input")[0]["execution_count"]
    assert cause in reply.error
    assert re.findall(r"Cell \d+, line .*", reply.error) == [f"Cell {count}, line 4  {line}"]
    assert ".py" not in reply.error


def test_a_cell_may_join_the_group_itself_and_keep_its_run(kernel):
    reply = kernel.run(
        "%%ranks 4 --nodes 2 --as kept  # a comment\n"
        "dist.init_process_group('gloo')\ndist.barrier()\nprint(os.environ['LOCAL_RANK'])"
    )
    assert reply.error == ""
    assert kernel.run("print(*kept.output, kept.trace[3][-1].op)").text == "0 1 0 1 barrier\n"


def test_a_cell_may_run_on_an_emulated_link(kernel):
    reply = kernel.run("%%ranks 2 --link 0.01,1e9 --as kept\ndist.barrier()")
    assert "emulated link of 10 ms" in reply.text
    assert kernel.run("c = kept.trace[0][-1]; print(c.end - c.start >= 0.02)").text == "True\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "required: N"),
        ("two", "invalid int value: 'two'"),
        ("0", "from 1 to"),
        ("3 --nodes 2", "evenly"),
        ("2 --fast", "Usage: %%ranks N"),
        ("2 --as 1x", "variable's name"),
        ("2 '", "quotation"),
        ("2 --link slow", "LATENCY,BANDWIDTH"),
    ],
)
def test_a_bad_first_line_gets_a_plain_message(kernel, options, words):
    error = kernel.run(f"%%ranks {options}\npass").error
    assert error.startswith("%%ranks: ") and words in error
