"""The placement map of a torchrun job: its agents, their ranks, and what was written where."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt

from ddplab.analysis.words import counted
from ddplab.plots.style import BAND, FAINT, PAPER, arrow, box, canvas, rank_colour, styled

_COLUMN, _GAP, _MARGIN = 1.45, 0.4, 0.15
_RANK_WIDTH = _COLUMN - _MARGIN
_NODE_TOP, _AGENT_TOP, _RANK_TOP, _RANK_BOTTOM = 0.75, 1.15, 1.9, 2.5
_DISK_TOP, _SHARED_TOP = 2.95, 3.85


@styled
def draw_placement(places: Sequence[Mapping[str, int]]) -> None:
    """Draw a job from `places`: each rank's "GROUP_RANK" and "LOCAL_RANK", in rank order.

    If they also count its "downloads" and "saves", the nodes' disks and shared storage are drawn.
    """
    nodes = sorted({place["GROUP_RANK"] for place in places})
    members = [[r for r, place in enumerate(places) if place["GROUP_RANK"] == n] for n in nodes]
    storage = any("downloads" in place or "saves" in place for place in places)
    widths = [max(len(ranks), 2) * _COLUMN + _MARGIN for ranks in members]
    width = sum(widths) + _GAP * len(nodes)
    bottom = (_DISK_TOP + 0.4 if storage else _RANK_BOTTOM) + _MARGIN
    title = f"{len(places)} ranks under {counted(len(nodes), 'agent')}"
    axes = canvas(width, _SHARED_TOP + 0.5 if storage else bottom + 0.1, title)
    box(axes, _GAP / 2, 0.05, width - _GAP, 0.4, "rendezvous store", fill=PAPER)
    if storage:
        box(axes, _GAP / 2, _SHARED_TOP, width - _GAP, 0.4, "shared storage", fill=PAPER)

    left = _GAP / 2
    for node, ranks, node_width in zip(nodes, members, widths, strict=True):
        middle = left + node_width / 2
        box(axes, left, _NODE_TOP, node_width, bottom - _NODE_TOP, fill=BAND)
        axes.text(left + _MARGIN, _NODE_TOP + 0.25, f"node {node}", size=10, weight="bold")
        box(axes, middle - 0.75, _AGENT_TOP, 1.5, 0.4, "torchrun agent")
        arrow(axes, (middle, _AGENT_TOP), (middle, 0.45))
        if storage:  # the margins leave a lane for arrows that pass it by
            disk = f"node {node}'s own disk"
            box(axes, left + 0.6, _DISK_TOP, node_width - 1.2, 0.4, disk, fill=PAPER)
        for rank in ranks:
            place, colour = places[rank], rank_colour(rank)
            x = left + _MARGIN + place["LOCAL_RANK"] * _COLUMN
            label = f"rank {rank}\nlocal rank {place['LOCAL_RANK']}"
            box(axes, x, _RANK_TOP, _RANK_WIDTH, _RANK_BOTTOM - _RANK_TOP, label, colour)
            centre = x + _RANK_WIDTH / 2
            arrow(axes, (middle, _AGENT_TOP + 0.4), (centre, _RANK_TOP), FAINT)
            if place.get("downloads"):
                arrow(axes, (centre, _RANK_BOTTOM), (centre, _DISK_TOP), colour)
                axes.text(centre + 0.08, _DISK_TOP - 0.2, "downloads")
            if place.get("saves"):
                lane = x + _RANK_WIDTH - 0.2 if centre > middle else x + 0.2
                arrow(axes, (lane, _RANK_BOTTOM), (lane, _SHARED_TOP), colour)
                axes.text(lane + 0.08, _SHARED_TOP - 0.14, "saves")
        left += node_width + _GAP
    plt.show()
