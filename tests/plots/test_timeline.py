from matplotlib.figure import Figure

from ddplab import launch
from tests.analysis.findings.training import take_steps
from tests.programs import failure


def bars(figure, label):
    return [len(c.get_paths()) for c in figure.axes[0].collections if c.get_label() == label]


def test_phases_follow_each_other_and_the_gradient_sync_lies_in_backward():
    run = launch(take_steps, (2, 2))
    spans = run.spans[1]
    assert [span.phase for span in spans] == ["forward", "backward", "step"] * 2
    times = [time for span in spans for time in (span.start, span.end)]
    assert times == sorted(times)
    sync = next(call for call in run.trace[1] if call.in_backward)
    assert spans[1].start < sync.start < sync.end < spans[1].end


def test_a_timeline_has_a_lane_a_rank_with_every_span_and_call():
    run = launch(take_steps, (3, 3, 3), world_size=3)
    figure = run.timeline()
    assert isinstance(figure, Figure)
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert labels == ["rank 0", "rank 1", "rank 2"]
    assert [bars(figure, phase) for phase in ("forward", "backward", "step")] == [[3] * 3] * 3
    assert bars(figure, "communication") == [len(calls) for calls in run.trace]
    assert run.timeline(1, 2).axes[0].get_xlim() == (1, 2)


def test_a_failure_has_one_with_the_fault_marked():
    figure = failure(take_steps, (3, 2)).timeline()
    first, second = (text.get_text() for text in figure.axes[0].texts)
    assert "all_reduce" in first
    assert "barrier" in second
    assert figure.get_suptitle().startswith("Mismatch")


def test_a_run_that_did_nothing_can_be_drawn(tmp_path):
    def fail():
        raise ValueError(r"$\not math$")

    for figure in (launch(int).timeline(), failure(fail).timeline()):
        figure.savefig(tmp_path / "timeline.png")
        assert bars(figure, "forward") == [0, 0]
