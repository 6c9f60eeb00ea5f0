"""The timeline and the pictures, in a notebook."""

import io
import re

import matplotlib.image
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.lessons
RUN = """\
import time, torch, torch.distributed as dist
from ddplab import launch
def main():
    dist.all_reduce(torch.ones(1000))  # </script><img src=x> it's text
    time.sleep(0.3)
    dist.broadcast(torch.ones(5), 0)
run = launch(main)
run.timeline()"""
EDITED = "figure = run.timeline()\nfigure.suptitle('mine')\nfigure"


def test_it_zooms_names_a_call_and_is_still_a_figure_that_suits_a_dark_page(lab):
    notebook = lab.open(lab.new_notebook([RUN, EDITED]), theme="dark")
    output, mouse = notebook.run(0), notebook.page.mouse
    lane = output.locator(".lane").first
    calls = lane.locator(".communication")
    expect(calls).to_have_count(2)
    calls.first.hover()
    words = r"all_reduce float32\[1000\] · 4,000 bytes.*line 4 .*<img src=x> it's text"
    expect(output.get_by_role("status")).to_contain_text(re.compile(words, re.S))

    box = lane.bounding_box()
    mouse.move(box["x"] + box["width"] - 1, box["y"] + 5)
    mouse.down()
    mouse.move(calls.last.bounding_box()["x"] - 20, box["y"] + 5, steps=3)
    mouse.up()
    expect(calls).to_have_count(1)
    calls.hover()
    expect(output.get_by_role("status")).to_contain_text("broadcast float32[5] from rank 0")
    output.get_by_role("button", name="Show all").press("Enter")
    expect(calls).to_have_count(2)

    picture = notebook.run(1).locator(".jp-RenderedImage img")
    pixels = matplotlib.image.imread(io.BytesIO(picture.screenshot()))
    assert pixels[..., :3].mean() < 0.3
