"""The course's data: the handwritten digits that come with scikit-learn.

They are the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

import importlib.metadata

import numpy
import torch
from torch.utils.data import TensorDataset

_TEST_SIZE = 357


def digits() -> tuple[TensorDataset, TensorDataset]:
    """1440 training and 357 test items: 64 pixels from 0 to 1, and a label from 0 to 9.

    The split is the same on every call.
    """
    # This is the file that `sklearn.datasets.load_digits` reads. Importing that takes seconds.
    package = importlib.metadata.distribution("scikit-learn")
    rows = numpy.loadtxt(
        str(package.locate_file("sklearn/datasets/data/digits.csv.gz")), delimiter=","
    )
    pixels, labels = rows[:, :-1], rows[:, -1]
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    inputs = (torch.tensor(pixels, dtype=torch.float32) / 16)[order]
    targets = torch.tensor(labels, dtype=torch.int64)[order]
    return (
        TensorDataset(inputs[_TEST_SIZE:], targets[_TEST_SIZE:]),
        TensorDataset(inputs[:_TEST_SIZE], targets[:_TEST_SIZE]),
    )
