"""The doctor on this machine, as it is and with things broken."""

import json
import re

import pytest
from typer.testing import CliRunner

from ddplab import doctor
from ddplab.checkup import machine, nvidia, software
from ddplab.cli import app
from ddplab.launcher import capacity


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(nvidia, "survey", lambda: None)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def test_this_environment_is_ready():
    done = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    assert done.exit_code == 0, done.stdout
    for topic in ("Versions", "Backends", "All-reduce", "Kernel", "Extensions"):
        assert re.search(rf"(?m)^ok +{topic} ", done.stdout)


def test_a_failed_all_reduce_is_a_problem_with_its_cause(monkeypatch):
    def refused(backend):
        raise ConnectionRefusedError("no way through")

    monkeypatch.setattr(machine, "_add_up", refused)
    done = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    assert done.exit_code == 1
    assert re.search("problem +All-reduce .*no way through", done.stdout)
    assert "loopback" in done.stdout


def test_a_wrong_sum_is_a_problem(monkeypatch):
    monkeypatch.setattr(machine, "_add_up", lambda backend: 1.0)
    assert [remark.status for remark in machine.all_reduce()] == ["problem"]


def test_one_examination_that_crashes_does_not_stop_the_others(monkeypatch, capsys):
    monkeypatch.setattr(machine, "backends", lambda: __import__("no_such_torch"))
    doctor()
    shown = capsys.readouterr().out
    assert re.search("problem +Backends .*no_such_torch", shown) and re.search("ok +Kernel", shown)


def test_a_wrong_version_comes_with_its_pip_command(monkeypatch):
    real = software._version
    monkeypatch.setattr(software, "_version", lambda name: "1.0" if name == "torch" else real(name))
    (problem,) = (remark for remark in software.versions() if remark.remedy)
    assert "1.0 is installed" in problem.text and 'pip install "torch' in problem.remedy


def test_a_newer_torch_is_a_note_and_no_problem(monkeypatch):
    real = software._version
    monkeypatch.setattr(software, "_version", lambda name: "3.0" if name == "torch" else real(name))
    fine, note = software.versions()
    assert (fine.status, note.status) == ("ok", "note") and "torch 3.0 is newer" in note.text


def test_on_colab_only_torch_has_to_be_new_enough(monkeypatch):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "test")
    monkeypatch.setattr(software, "_version", lambda name: "1.0")
    _, problem = software.versions()
    assert problem.status == "problem" and "needs torch" in problem.text
    assert [*software.kernel(), *software.extensions()] == []


def test_another_environments_kernel_is_noticed(tmp_path, monkeypatch):
    spec = {"argv": ["/elsewhere/bin/python"], "display_name": "Other", "language": "python"}
    put(tmp_path / "kernels/python3/kernel.json", spec)
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    (remark,) = software.kernel()
    assert remark.status == "caution" and "/elsewhere/bin/python" in remark.text


def test_disabled_extensions_are_noticed(tmp_path, monkeypatch):
    server = {
        "ServerApp": {"jpserver_extensions": {"nbgrader.server_extensions.formgrader": False}}
    }
    put(tmp_path / "jupyter_server_config.json", server)
    put(tmp_path / "labconfig/page_config.json", {"disabledExtensions": {"anywidget": True}})
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", str(tmp_path))
    lab, formgrader = software.extensions()
    assert "labextension enable anywidget" in lab.remedy and "formgrader" in formgrader.remedy


@pytest.mark.parametrize(
    ("file", "limit", "words"),
    [("cpu.max", "50000 100000", "1 core,"), ("memory.max", str(2**30), "1.0 GiB")],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, file, limit, words):
    (tmp_path / file).write_text(limit)
    monkeypatch.setattr(capacity, "CGROUP", tmp_path)
    (remark,) = machine.resources()
    assert remark.status == "caution" and words in remark.text
