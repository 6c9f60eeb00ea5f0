"""The progress file."""

import errno
import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddplab.course import progress_file

NAMES = st.sampled_from(["a", "b", "é"])


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.tuples(NAMES, NAMES, st.none() | st.booleans() | st.text()), max_size=6))
def test_it_holds_the_last_value_of_every_key(tmp_path_factory, writes):
    folder = tmp_path_factory.mktemp("saved")
    for write in writes:
        assert progress_file.write(folder, *write) is None
    latest = {(section, key): value for section, key, value in writes}
    sections = progress_file.read(folder).sections
    found = {(name, key): value for name in sections for key, value in sections[name].items()}
    assert found == {key: value for key, value in latest.items() if value is not None}


def test_two_processes_lose_none_of_each_others_writes(tmp_path):
    code = (
        "import sys\nfrom ddplab.course import progress_file\nprint(flush=True)\ninput()\n"
        "for n in range(40): assert not progress_file.write('.', 's', f'{sys.argv[1]}{n}', n)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    writers = [
        subprocess.Popen([sys.executable, "-c", code, n], cwd=tmp_path, **pipes) for n in "ab"
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
    for writer in writers:
        writer.communicate()
        assert writer.returncode == 0
    assert len(progress_file.read(tmp_path).sections["s"]) == 80


def test_every_damaged_file_is_kept_and_named(tmp_path):
    contents = [b"", b'{"vers', b"\xff\x00\xfe", b"[]", b'{"version": 1, "sections": {"s": 3}}']
    for number, content in enumerate(contents, 1):
        (tmp_path / progress_file.FILE_NAME).write_bytes(content)
        name = f"ddplab-progress.damaged-{number}.json"
        assert name in progress_file.read(tmp_path).notice
        assert (tmp_path / name).read_bytes() == content
        assert progress_file.read(tmp_path) == progress_file.StoredProgress()


def test_a_write_tells_of_the_damaged_file_that_it_replaces(tmp_path):
    (tmp_path / progress_file.FILE_NAME).write_text("{")
    assert "damaged" in progress_file.write(tmp_path, "s", "k", 1)
    assert progress_file.read(tmp_path) == progress_file.StoredProgress({"s": {"k": 1}})


def test_text_that_is_not_valid_unicode_does_not_damage_the_file(tmp_path):
    progress_file.write(tmp_path, "s", "k", "\udcff")
    assert progress_file.read(tmp_path) == progress_file.StoredProgress({"s": {"k": "\udcff"}})


def test_a_newer_file_is_left_alone(tmp_path):
    content = json.dumps({"version": 2, "other": []})
    (tmp_path / progress_file.FILE_NAME).write_text(content)
    assert "newer" in progress_file.read(tmp_path).notice
    assert "newer" in progress_file.write(tmp_path, "s", "k", 1)
    assert (tmp_path / progress_file.FILE_NAME).read_text() == content


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_failed_write_gives_a_notice_and_keeps_the_old_file(tmp_path, monkeypatch, number):
    def refuse(descriptor):
        raise OSError(number, os.strerror(number))

    progress_file.write(tmp_path, "s", "k", 1)
    monkeypatch.setattr(os, "fsync", refuse)
    assert os.strerror(number) in progress_file.write(tmp_path, "s", "k", 2)
    assert progress_file.read(tmp_path).sections == {"s": {"k": 1}}
    assert not list(tmp_path.glob(".*.tmp"))


def test_nothing_is_left_beside_a_master(tmp_path):
    (tmp_path / "nbgrader_config.py").touch()
    (folder := tmp_path / "source" / "lesson").mkdir(parents=True)
    assert "go to students" in progress_file.write(folder, "s", "k", 1)
    assert list(folder.iterdir()) == []


def test_a_folder_that_is_gone_stays_gone(tmp_path):
    assert "isn't saved" in progress_file.write(tmp_path / "gone", "s", "k", 1)
    assert not (tmp_path / "gone").exists()
