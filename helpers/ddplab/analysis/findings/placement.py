"""Mistakes in the choice of simulated GPUs."""

from ddplab.analysis.findings.finding import Detector


class PlacementDetector(Detector):
    """Compares the GPUs that the ranks of a node have used."""
