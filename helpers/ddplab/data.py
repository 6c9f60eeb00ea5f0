"""The course's data: the handwritten digits that come with scikit-learn, and a text.

The digits are the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

import importlib.metadata
import os
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import numpy
import torch
from charset_normalizer import from_bytes
from torch.utils.data import TensorDataset

_TEST_SIZE = 357
_FEWEST_CHARACTERS, _MOST_BYTES, _LARGEST_ALPHABET = 20_000, 20_000_000, 5_000
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]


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


def corpus(path: str | os.PathLike[str] | None = None) -> str:
    """A text to train a language model on, with each run of white space as one space.

    It is the plain text file at `path`, or else the pages of Python's own `help`, which come with
    Python and differ between its versions.
    """
    text = " ".join(topics.values()) if path is None else _read(Path(path).expanduser())
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if len(text) < _FEWEST_CHARACTERS:
        raise ValueError(
            f"{path} has {len(text):,} characters, and training needs {_FEWEST_CHARACTERS:,}."
        )
    if (alphabet := len(set(text))) > _LARGEST_ALPHABET:
        raise ValueError(
            f"{path} has {alphabet:,} different characters, and the limit is {_LARGEST_ALPHABET:,}."
        )
    return text


def _read(path: Path) -> str:
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is larger than {_MOST_BYTES // 10**6} MB. Use a part of it.")
    found = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS).best()
    if found is None:
        raise ValueError(f"{path} can't be read as text. Save it as plain text, in UTF-8.")
    return str(found)
