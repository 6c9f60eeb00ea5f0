"""The code that runs inside a rank to record what it does, and every patch of PyTorch."""

import torch

from ddplab import torch_versions

# Before any of our modules trips over what an old torch lacks.
if _reason := torch_versions.refusal(torch.__version__):
    raise RuntimeError(_reason)
