"""Nodes, ranks and GPUs."""

import matplotlib.pyplot as plt

from ddplab.analysis.words import counted
from ddplab.launcher.run import Run
from ddplab.plots.style import ALERT, BAND, FAINT, PAPER, arrow, box, canvas, rank_colour, styled

_COLUMN, _GAP = 1.3, 0.3


@styled
def draw_cluster(run: Run) -> None:
    """Each node's ranks and, if the run had simulated GPUs, the ones that each rank used."""
    per_node, gpus = run.world_size // run.nodes, run.simulated_gpus or 0
    node_width = max(per_node, gpus) * _COLUMN + 0.2
    height = 2.5 if gpus else 1.3
    title = f"{run.world_size} ranks on {counted(run.nodes, 'node')}"
    title += ", with simulated GPUs" if gpus else ""
    axes = canvas(run.nodes * (node_width + _GAP), height, title)

    for node in range(run.nodes):
        left = _GAP / 2 + node * (node_width + _GAP)
        box(axes, left, 0.05, node_width, height - 0.1, fill=BAND)
        axes.text(left + 0.15, 0.3, f"node {node}", size=10, weight="bold")
        users = [0] * gpus
        for local_rank in range(per_node):
            rank = node * per_node + local_rank
            x, colour = left + 0.15 + local_rank * _COLUMN, rank_colour(rank)
            box(axes, x, 0.45, 1.2, 0.6, f"rank {rank}\nlocal rank {local_rank}", colour)
            asked = {r.gpu for r in run.gpu_requests[rank] if r.action != "current_device"}
            for gpu in sorted(asked & set(range(gpus)), key=str):
                assert gpu is not None
                users[gpu] += 1
                arrow(axes, (x + 0.6, 1.05), (left + 0.75 + gpu * _COLUMN, 1.7), colour)
        for gpu, count in enumerate(users):
            state = {0: "idle", 1: "1 rank"}.get(count, f"{count} ranks!")
            colour = ALERT if count > 1 else FAINT
            x = left + 0.15 + gpu * _COLUMN
            box(axes, x, 1.7, 1.2, 0.6, f"cuda:{gpu}\n{state}", colour, None if count else PAPER)
    plt.show()
