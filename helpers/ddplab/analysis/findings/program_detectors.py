"""The detectors of what a program does around its training."""

from ddplab.analysis.findings.data import DataDetector

DETECTORS = (DataDetector,)
