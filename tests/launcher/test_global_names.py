import pytest

from ddplab.launcher.global_names import global_names


@pytest.mark.parametrize(
    ("source", "read", "bound", "bound_inside"),
    [
        ("a = b.c", "b", "a", ""),
        ("a += 1", "a", "a", ""),
        ("del a", "a", "a", ""),
        ("import a.b", "", "a", ""),
        ("a = [b * c for b in d]", "dc", "a", ""),
        ("def f(a=b):\n    c = a\n    return lambda: c + d", "bd", "f", ""),
        ("def f():\n    global a\n    a = 1", "", "f", "a"),
        ("class C(B):\n    a = 1\n    b = a\n    c = c", "Bc", "C", ""),
    ],
)
def test_what_code_reads_and_binds(source, read, bound, bound_inside):
    names = global_names(compile(source, "cell", "exec"))
    assert set(names.read) - {"__name__"} == set(read)
    assert (names.bound, names.bound_inside) == (set(bound), set(bound_inside))
