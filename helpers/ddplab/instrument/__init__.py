"""The code that runs inside a rank to record what it does, and every patch of PyTorch."""
