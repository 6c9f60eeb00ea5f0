import ast
import gc
from concurrent.futures import ThreadPoolExecutor

from ddpgrade.classroom.autograde.parsing import defined_names, definitions_only, parse


def test_defined_names_leave_out_imports():
    assert defined_names("import os\na = 1\ndef f():\n    b = a") == {"a", "f"}
    assert defined_names("return 1") == defined_names("%time a = 1") == set()


def test_definitions_only():
    cell = "import os\nwhile True: pass\nsize = 3\nrun = launch(f)\ndef f(): pass"
    assert definitions_only(cell) == "import os\n\nsize = 3\n\ndef f(): pass"


def test_parsing_survives_another_thread_that_parses_during_a_garbage_collection():
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # it starts the thread, which mustn't happen in a collection

        def let_it_in(*_):
            other.submit(ast.parse, "1").result()

        gc.collect()
        gc.callbacks.append(let_it_in)
        try:
            tree = parse("x = [1, (2, f(3))]\n" * 1000)
        finally:
            gc.callbacks.remove(let_it_in)
    assert len(tree.body) == 1000
    assert gc.isenabled()
