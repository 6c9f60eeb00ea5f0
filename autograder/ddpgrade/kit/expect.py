"""Comparisons of what the ranks returned with what they should have. `expect...` raises `Wrong`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ddpgrade.kit.inputs import PerRank
from ddpgrade.kit.verdict import Wrong
from ddpgrade.kit.words import brief, listed

Result = TypeVar("Result")

_TYPE_NAMES = {int: "an int", Tensor: "a tensor"}
_TYPE_ADVICE = "A one-element tensor gives up its number to .item()."


def expect(condition: object, mistake: str, *evidence: str) -> None:
    """Raise `Wrong(mistake, *evidence)` unless `condition` is true."""
    if not condition:
        raise Wrong(mistake, *evidence)


def unless_wrong(results: Iterable[Result | Wrong]) -> list[Result]:
    """The ranks' results. A probe may return a `Wrong` instead, and the first of them is raised."""
    sound = []
    for result in results:
        if isinstance(result, Wrong):
            raise result
        sound.append(result)
    return sound


def expect_type(results: Iterable[Any], kind: type, name: str = "", advice: str = "") -> None:
    """Every rank must have returned a `kind`. The verdict calls it `name`, such as "a pair"."""
    results = list(results)
    name = name or _TYPE_NAMES.get(kind, f"a {kind.__name__}")
    for rank, result in enumerate(results):
        if result is None:
            some = any(other is not None for other in results)
            raise Wrong(
                "only some ranks return a result." if some else "it returns nothing.",
                f"Rank {rank} returned None. Every rank must return {name}.",
            )
        if not isinstance(result, kind) or (isinstance(result, bool) and kind is not bool):
            if not advice and kind in (int, float) and isinstance(result, Tensor):
                advice = _TYPE_ADVICE
            evidence = f"Rank {rank} returned {brief(result)}. {advice}".strip()
            raise Wrong(f"it must return {name}.", evidence)


class NearMiss(NamedTuple):
    """What a known mistake makes every rank return or, as a `PerRank`, each of them."""

    value: Any
    mistake: str
    advice: str = ""


def expect_all(
    results: Sequence[Any],
    expected: Any,
    name: str = "result",
    *,
    given: str = "",
    near_misses: Iterable[NearMiss] = (),
    tolerance: float = 1e-4,
) -> None:
    """Every rank must have returned the number or tensor `expected`, up to rounding.

    The verdict is the first near miss that fits, or else says whether the ranks agree. It calls
    the value "the `name`", and its evidence opens with the sentence `given`.
    """

    def matches(value: Any) -> list[bool]:
        values = value if isinstance(value, PerRank) else [value] * len(results)
        return [close(*pair, tolerance) for pair in zip(results, values, strict=True)]

    if all(matches(expected)):
        return
    agree = all(matches(results[0]))
    returned = f"Every rank returned {_shown(results[0])}"
    if not agree:
        returned = f"The ranks returned {listed(map(_shown, results))}"
    seen = f"{given} {returned}; the {name} should be {_shown(expected)}.".strip()
    for miss in near_misses:
        if all(matches(miss.value)):
            raise Wrong(miss.mistake, seen, miss.advice)
    if agree:
        raise Wrong(f"the ranks agree, but on the wrong {name}.", seen)
    if all(torch.as_tensor(result).isnan().any() for result in results):
        raise Wrong(f"the {name} is NaN.", seen, "Is something divided by zero?")
    if any(matches(expected)):
        raise Wrong(f"only some ranks get the {name}.", seen, "Which collective informs them all?")
    raise Wrong(f"the ranks disagree about the {name}.", seen, "Is some part of it still local?")


def _shown(value: Any) -> str:
    """Like `brief`, but with the numbers of a small tensor."""
    if not isinstance(value, Tensor) or value.dim() > 1 or value.numel() > 8:
        return brief(value)
    return f"[{', '.join(map(brief, value.tolist()))}]" if value.dim() else brief(value.item())


def close(a: Any, b: Any, tolerance: float = 1e-4) -> bool:
    """Whether two numbers or tensors agree, up to the rounding of float32."""
    a, b = (torch.as_tensor(value, dtype=torch.float64) for value in (a, b))
    return a.shape == b.shape and torch.allclose(a, b, rtol=tolerance, atol=tolerance / 10)


def factor_between(got: Tensor, wanted: Tensor, tolerance: float = 1e-3) -> float | None:
    """The number that the vector `wanted` was multiplied by, if nothing else happened to it."""
    got, wanted = got.double(), wanted.double()
    factor = (got @ wanted / (wanted @ wanted)).item()
    return factor if close(got, factor * wanted, tolerance) else None


def odd_rank(by_rank: Sequence[Tensor]) -> int | None:
    """The first rank whose tensor is not exactly rank 0's, if there is one."""
    return next((r for r, own in enumerate(by_rank) if not torch.equal(own, by_rank[0])), None)
