import random

import pytest

from ddpgrade.classroom.autograde.mirror import read_folder, write_folder


def tree(rng, prefix=""):
    contents = {}
    for name in rng.sample("abc", rng.randrange(4)):
        if len(prefix) < 4 and rng.random() < 0.5:
            contents |= {prefix + name: None} | tree(rng, f"{prefix}{name}/")
        else:
            contents[prefix + name] = rng.randbytes(rng.randrange(3))
    return contents


def test_a_folder_becomes_any_other(tmp_path):
    rng = random.Random(0)
    for _ in range(100):
        write_folder(tmp_path, contents := tree(rng))
        assert read_folder(tmp_path) == contents


@pytest.mark.parametrize("name", ["../out", "a/../../out", "{tmp}/out"])
def test_no_name_leads_out_of_the_folder(tmp_path, name):
    with pytest.raises(ValueError, match="outside"):
        write_folder(tmp_path / "folder", {"a": None, name.format(tmp=tmp_path): b""})
    assert list(tmp_path.iterdir()) == []
