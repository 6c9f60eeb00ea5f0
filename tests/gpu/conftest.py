"""These tests need one real NVIDIA GPU, and aren't collected on a machine that has none."""

import torch

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]
