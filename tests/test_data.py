import torch
from sklearn.datasets import load_digits

from ddplab.data import digits


def test_the_digits_are_scikit_learns_in_a_fixed_order():
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    for part, rows in zip(digits(), (order[357:], order[:357]), strict=True):
        expected = (pixels[rows].float() / 16, labels[rows])
        torch.testing.assert_close(part.tensors, expected, rtol=0, atol=0)
