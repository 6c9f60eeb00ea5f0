import unicodedata

import pytest
import torch
from sklearn.datasets import load_digits

from ddplab.data import corpus, digits


def test_the_digits_are_scikit_learns_in_a_fixed_order():
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    for part, rows in zip(digits(), (order[357:], order[:357]), strict=True):
        expected = (pixels[rows].float() / 16, labels[rows])
        torch.testing.assert_close(part.tensors, expected, rtol=0, atol=0)


BOOK = "Zoë said: “The café is open”, and went in.\n\n  It was warm.\n" * 500


def test_the_default_text_is_long_and_has_only_single_spaces():
    text = corpus()
    assert len(text) > 300_000 and text == " ".join(text.split())


@pytest.mark.parametrize(
    "content",
    [
        *(BOOK.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")),
        BOOK.replace("\n", "\r\n").encode(),
        unicodedata.normalize("NFD", BOOK).encode(),
    ],
    ids=range(7),
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "book.txt").write_bytes(content)
    assert corpus(tmp_path / "book.txt") == " ".join(BOOK.split())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: b"", "has 0 characters"),
        (lambda: BOOK[:5000].encode(), "training needs 20,000"),
        (lambda: bytes(20_000_001), "larger than 20 MB"),
        (lambda: b"%PDF" + bytes(range(256)) * 200, "can't be read as text"),
        (lambda: "".join(map(chr, range(0x4E00, 0x6E00))).encode() * 3, "different characters"),
    ],
)
def test_a_file_that_is_no_use_is_refused(tmp_path, content, words):
    (tmp_path / "book.txt").write_bytes(content())
    with pytest.raises(ValueError, match=words):
        corpus(tmp_path / "book.txt")
