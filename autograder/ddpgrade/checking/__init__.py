"""What a notebook calls to have an answer checked. Importing it doesn't import torch."""

CHECKS_FILE = "checks.py"  # beside a notebook, with exercises that an instructor has added
UNSENDABLE = "it can't be sent to the ranks."  # the verdict on an answer that can't be pickled
