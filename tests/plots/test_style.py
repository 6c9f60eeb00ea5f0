"""The course's style applies to its own pictures, and to no others."""

import matplotlib.pyplot as plt
import pytest

from ddplab.plots.drift import draw_drift
from ddplab.plots.ring import draw_ring


@pytest.mark.filterwarnings("error")  # a warning would land in a lesson's output
def test_a_chart_and_a_diagram_have_the_style_and_the_settings_stay(monkeypatch, tmp_path):
    figures = []

    def show():
        plt.savefig(tmp_path / "picture.png", bbox_inches="tight")  # as a notebook does
        figures.append(plt.gcf())
        plt.close()

    monkeypatch.setattr(plt, "show", show)
    with plt.rc_context({"axes.titlesize": 30}):
        draw_drift({"run": [0, 1]})
        draw_ring(2)
        assert plt.rcParams["axes.titlesize"] == 30 and plt.rcParams["axes.spines.top"]

    assert [figure.axes[0].title.get_fontsize() for figure in figures] == [11, 11]
    assert not figures[0].axes[0].spines["top"].get_visible()
    later = plt.figure()
    plt.close(later)
    assert later.get_frameon()


def test_a_students_own_plot_still_appears_after_ours(kernel):
    ours = kernel.run("from ddplab.plots.ring import draw_ring\ndraw_ring(2)")
    theirs = kernel.run("import matplotlib.pyplot as plt\nlines = plt.plot([1, 2])")
    for reply in (ours, theirs):
        assert ["image/png" in shown["data"] for shown in reply.of("display_data")] == [True]
        assert reply.of("stream", "error") == []
