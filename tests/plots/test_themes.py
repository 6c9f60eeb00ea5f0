"""Every picture reads on JupyterLab's light page and on its dark one."""

import base64
import importlib
import inspect
import io
import pkgutil

import matplotlib.pyplot as plt
import numpy
import pytest
import torch
import torch.distributed as dist
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.colors import to_rgb
from matplotlib.text import Text

import ddplab.plots
from ddplab import launch
from tests.analysis.findings.training import take_steps
from tests.programs import failure

PAGES = ("#ffffff", "#111111")
# No colour reaches more than 4.35 on both pages, and a translucent band takes a little off that.
TEXT_CONTRAST, LINE_CONTRAST = 3.7, 2.2

MODULES = [
    importlib.import_module(f"ddplab.plots.{module.name}")
    for module in pkgutil.iter_modules(ddplab.plots.__path__)
]
PICTURES = {
    name: draw
    for module in MODULES
    for name, draw in vars(module).items()
    if name.startswith("draw_") and name != "draw_lanes"  # which draws a part of two others
}


def add_up_on_one_gpu():
    numbers = torch.ones(2)
    dist.all_reduce(numbers)
    torch.ones(1).cuda()
    return torch.ones(2), numbers


def returning(value):
    return launch(lambda: value)


@pytest.fixture(scope="module")
def arguments():
    """What to draw, for each picture. A new picture with parameters needs an entry."""
    added = launch(add_up_on_one_gpu, world_size=3, simulated_gpus=3, quiet=True)
    log = [{"epoch": n, "train_loss": 1 / n, "test_loss": 1 / n, "accuracy": n / 4} for n in (1, 2)]
    losses = {step: 1 / step for step in range(1, 21)}
    held = {"weights": 4_000_000, "gradients": 4_000_000, "optimizer": 8_000_000}
    place = {"LOCAL_RANK": 0, "downloads": 1, "saves": 1}
    return {
        **{name: [] for name, draw in PICTURES.items() if not inspect.signature(draw).parameters},
        "draw_schedule": [["FFBB", "FBFB"], "Title"],
        "draw_curves": [{"one": ([0, 1], [2, 1]), "two": ([0, 1], [1, 2])}, "Title", "x", "y"],
        "draw_scaling": [{"weak": {1: 10, 2: 18}, "strong": {1: 10, 2: 12}}],
        "draw_cluster": [added],
        "draw_collective": [added],
        "draw_drift": [{"healthy": [0, 0], "drifting": [0, 1]}],
        "draw_forecast": [[1e6, 1e11], {"one": [8, 0.1], "two": [4, 0.1]}, 1e10],
        "draw_gaps": [{"all": [0, 0], "some": [1, 2]}, 2],
        "draw_last_steps": [{"run": launch(take_steps, (2, 2))}],
        "draw_link": [[64, 2**24], {2: [0.01, 0.1], 3: [0.02, 0.2]}, lambda size, n: n / 100, 2],
        "draw_losses": [[3, 2, 1], [[3, 1, 1], [3, 3, 1]]],
        "draw_memory": [{"DDP": [held] * 7}],
        "draw_padding_error": [{10: {1: (9, 10), 3: (10, 12)}}],
        "draw_placement": [[place | {"GROUP_RANK": node} for node in range(2)]],
        "draw_replicas": [dict.fromkeys("abc", returning([(0, 0), (1, 0), (1, 1)]))],
        "draw_report": [log, log, [(0, 9), (8, 20)]],
        "draw_restarts": [losses, [{1: 1, 9: 0.1}, {8: 0.1, 20: 0.05}]],
        "draw_ring": [],
        "draw_shards": [returning({"epoch 0": [0, 1]}), 3],
        "draw_steps": [{1: 0.02, 2: 0.04}, {1: 0.03, 2: 0.03}, 0.01],
        "draw_timeline": [failure(take_steps, (3, 2)).run],
    }


@pytest.fixture
def figure_of(arguments, monkeypatch):
    def figure_of(name):
        figure = PICTURES[name](*arguments[name]) or plt.gcf()
        plt.close(figure)
        return figure

    monkeypatch.setattr(plt, "show", lambda: None)
    return figure_of


def contrast(first, second):
    """WCAG's ratio, for RGB colours or arrays of them."""

    def luminance(rgb):
        rgb = numpy.asarray(rgb)
        linear = numpy.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
        return linear @ (0.2126, 0.7152, 0.0722) + 0.05

    ratio = luminance(first) / luminance(second)
    return numpy.maximum(ratio, 1 / ratio)


def without_its_text(figure, monkeypatch):
    """The figure's RGBA pixels, bottom row first, and the texts that were left out of them."""
    texts, draw = set(), Text.draw

    def noting(text, renderer):
        if text.get_visible() and text.get_text():
            texts.add(text)
        draw(text, renderer)

    monkeypatch.setattr(Text, "draw", noting)
    monkeypatch.setattr(RendererAgg, "draw_text", lambda *args, **kwargs: None)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return numpy.asarray(canvas.buffer_rgba())[::-1] / 255, texts


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_has_no_background_and_reads_on_both_pages(name, figure_of, monkeypatch):
    figure = figure_of(name)
    pixels, texts = without_its_text(figure, monkeypatch)
    alpha = pixels[..., 3:]
    assert texts and alpha[-1, 0] == 0 and (alpha < 0.2).mean() > 0.4

    poor = []
    for page in PAGES:
        shown = alpha * pixels[..., :3] + (1 - alpha) * to_rgb(page)
        for text in texts:
            left, bottom, right, top = text.get_window_extent().extents.clip(0).astype(int)
            ratios = contrast(to_rgb(text.get_color()), shown[bottom:top, left:right])
            if numpy.quantile(ratios, 0.2) < TEXT_CONTRAST:
                poor.append((page, text.get_text()))
        for line in (line for axes in figure.axes for line in axes.lines):
            stroked = line.get_linestyle() != "None"
            if stroked and contrast(to_rgb(line.get_color()), to_rgb(page)) < LINE_CONTRAST:
                poor.append((page, line.get_label()))
    assert poor == []


def test_your_link_cannot_cross_the_forecasts_legend(figure_of):
    figure = figure_of("draw_forecast")
    FigureCanvasAgg(figure).draw()
    legend = figure.axes[0].get_legend().get_window_extent()
    assert not any(legend.overlaps(axes.bbox) for axes in figure.axes)


@pytest.mark.parametrize(
    "cell",
    [
        "from ddplab.plots.drift import draw_drift\ndraw_drift({'run': [0, 1]})",
        "from ddplab import launch\nlaunch(int).timeline()",
    ],
    ids=["shown", "last expression"],
)
def test_a_kernel_sends_a_transparent_image_and_asks_for_no_background(cell, kernel):
    outputs = kernel.run(cell).of("display_data", "execute_result")
    (picture,) = (output for output in outputs if "image/png" in output["data"])
    assert "needs_background" not in str(picture["metadata"])
    pixels = plt.imread(io.BytesIO(base64.b64decode(picture["data"]["image/png"])))
    assert (pixels[..., 3] < 0.2).mean() > 0.5
