"""What many checks ask of a run, and how they put numbers into words."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ddpgrade.checking.verdict import Wrong
from ddplab import LaunchError
from ddplab.analysis.words import listed


def mine(by_rank: Sequence[Any]) -> Any:
    """In a rank: its own item."""
    return by_rank[dist.get_rank()]


def close(a: Any, b: Any, tolerance: float = 1e-4) -> bool:
    """Whether two numbers or tensors agree, up to the rounding of float32."""
    a, b = (torch.as_tensor(value, dtype=torch.float64) for value in (a, b))
    return a.shape == b.shape and torch.allclose(a, b, rtol=tolerance, atol=tolerance / 10)


def brief(value: Any) -> str:
    """A value as it appears in a verdict."""
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"a tensor of {dtype} and shape {list(value.shape)}"
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:z.3f}"
    return reprlib.repr(value)


def briefly(values: Sequence[Any]) -> str:
    return listed(map(brief, values))


def facts(error: LaunchError) -> list[str]:
    """The diagnosis without its advice, which knows nothing of the exercise."""
    return str(replace(error.diagnosis, advice="")).splitlines()


def hangs(error: LaunchError) -> bool:
    """Whether the ranks' calls failed to fit together, which PyTorch would mostly wait out."""
    return error.kind in ("deadlock", "mismatch")


def was_killed(error: LaunchError) -> bool:
    return error.kind == "died" and "SIGKILL" in str(error)


def require_type(results: Sequence[Any], kind: type, name: str, advice: str = "") -> None:
    """Every rank must have returned a `kind`, which the verdict calls `name` ("a float")."""
    for rank, result in enumerate(results):
        if result is None:
            some = any(other is not None for other in results)
            raise Wrong(
                "only some ranks return a result." if some else "it returns nothing.",
                f"Rank {rank} returned None. Every rank must return {name}.",
            )
        if not isinstance(result, kind) or (isinstance(result, bool) and kind is not bool):
            evidence = f"Rank {rank} returned {brief(result)}. {advice}".strip()
            raise Wrong(f"it must return {name}.", evidence)
