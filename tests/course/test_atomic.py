from pathlib import Path

import pytest

from ddplab.course.atomic import replace_file, replace_folder


@pytest.fixture
def folder(tmp_path):
    replace_file(tmp_path / "lesson" / "old.txt", b"old")
    return tmp_path / "lesson"


def listing(root):
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*"))


def test_a_folder_is_replaced_whole_and_leaves_no_draft(folder, tmp_path):
    replace_folder(folder, {Path("data/new.txt"): b"new"})
    assert listing(tmp_path) == ["lesson", "lesson/data", "lesson/data/new.txt"]


def test_the_old_folder_can_be_kept(folder, tmp_path):
    replace_folder(folder, {Path("new.txt"): b"new"}, backup=tmp_path / "history" / "1")
    assert listing(folder) == ["new.txt"]
    assert (tmp_path / "history" / "1" / "old.txt").read_bytes() == b"old"


@pytest.mark.parametrize("backup", [None, "kept"])
def test_an_interruption_between_the_renames_puts_the_old_folder_back(
    folder, tmp_path, monkeypatch, backup
):
    rename = Path.rename

    def interrupted(path, target):
        if (path / "new.txt").exists():
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replace_folder(folder, {Path("new.txt"): b"new"}, backup and tmp_path / backup)
    assert listing(tmp_path) == ["lesson", "lesson/old.txt"]
