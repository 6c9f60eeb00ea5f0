"""What a notebook calls to have an answer checked. Importing it doesn't import torch."""

CHECKS_FILE = "checks.py"  # beside a notebook, with exercises that an instructor has added
