"""The report's text, JSON and exit code."""

import json

import pytest

from ddplab.analysis import Analysis
from ddplab.analysis.diagnosis import Diagnosis, Evidence
from ddplab.analysis.findings.finding import Finding
from ddplab.commands.report import ReportOptions, report
from ddplab.trace.events import SourceLine

ROW = Evidence((0, 1), "reads", SourceLine("train.py", 7, "for x in loader:"))
BUG = Finding("epoch-repeats", (0, 1), "The shuffle repeats.", (ROW,), "Call set_epoch.")
CAUTION = Finding("padded-samples", (1,), "Samples were repeated.", level="caution")
HANG = Diagnosis("deadlock", (0,), "Deadlock.")


@pytest.mark.parametrize(
    ("diagnosis", "findings", "options", "formed", "code"),
    [
        (None, [BUG], {}, True, 0),
        (None, [BUG], {"strict": True}, True, 1),
        (None, [CAUTION], {"strict": True}, True, 0),
        (None, [BUG], {"strict": True, "allow": ["epoch-repeats"]}, True, 0),
        (None, [BUG], {"strict": True, "allow": ["padded-samples"]}, True, 1),
        (HANG, [], {}, True, 1),
        (None, [], {}, False, 0),
        (None, [], {"strict": True}, False, 1),
    ],
)
def test_the_exit_code(diagnosis, findings, options, formed, code):
    analysis = Analysis(diagnosis, findings, [], [])
    assert report(analysis, 2, ReportOptions(**options), group_formed=formed) == code


def test_an_allowed_finding_is_counted_and_kept_in_the_json(tmp_path, capsys):
    file = tmp_path / "report.json"
    analysis = Analysis(None, [BUG, CAUTION], ["2 passes"], ["stopped watching files"])
    report(analysis, 2, ReportOptions(True, ["epoch-repeats"], file), simulated_gpus=2)
    text, document = capsys.readouterr().err, json.loads(file.read_text())
    assert BUG.cause not in text
    for words in (CAUTION.cause, "1 that you allow", "2 passes", "stopped watching", "simulated"):
        assert words in text
    assert (document["version"], document["exit_code"], document["simulated_gpus"]) == (1, 0, 2)
    assert [finding["allowed"] for finding in document["findings"]] == [True, False]
    assert document["findings"][0]["evidence"] == [
        {
            "ranks": [0, 1],
            "doing": "reads",
            "file": "train.py",
            "line": 7,
            "code": "for x in loader:",
            "note": None,
        }
    ]
