"""Scripts on Accelerate, transformers' Trainer and Lightning, right and with a planted hang."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from ddplab.torchrun import torchrun

pytestmark = pytest.mark.slow  # importing one of them takes each rank many seconds


@pytest.fixture(autouse=True)
def offline_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def script(library):
    return Path(__file__).with_name(f"with_{library}.py")


def run(library, *arguments):
    command = ["ddplab", "run", "--strict", "--json", "report.json", script(library), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    return done, json.loads(Path("report.json").read_text())


def result(output):
    return re.search(r"result .*", output)[0]


@pytest.mark.parametrize("library", ["accelerate", "trainer", "lightning"])
def test_a_right_script_gets_torchruns_result_and_no_finding(library):
    done, report = run(library)
    assert done.returncode == 0, done.stderr
    assert report["findings"] == report["notes"] == []
    assert {"the losses, for NaN and infinity"} < set(report["checked"])
    assert any("replicas' parameters, after" in line for line in report["checked"])
    plain = torchrun(script(library), timeout=900).attempts[0].output[0]
    assert result(done.stdout) == result(plain)


@pytest.mark.parametrize(
    ("library", "code", "package"),
    [
        ("accelerate", "accelerator.gather(errors)", "accelerate"),
        ("trainer", "scores = trainer.evaluate()", "accelerate"),
        ("lightning", "trainer.fit(", "lightning"),
    ],
)
def test_a_planted_hang_is_named_with_the_users_line_and_the_librarys_call(library, code, package):
    done, report = run(library, "hang")
    assert done.returncode == 1
    assert report["diagnosis"]["kind"] in ("deadlock", "mismatch")
    first = report["diagnosis"]["evidence"][0]
    assert first["ranks"] == [0] and first["code"].startswith(code)
    assert f" in {package}" in first["note"]
