"""The detectors of what a program does around its training."""

from ddplab.analysis.findings.data import DataDetector
from ddplab.analysis.findings.files import FileDetector
from ddplab.analysis.findings.late_ranks import LateRankDetector
from ddplab.analysis.findings.misuse import MisuseDetector

DETECTORS = (DataDetector, MisuseDetector, FileDetector, LateRankDetector)
