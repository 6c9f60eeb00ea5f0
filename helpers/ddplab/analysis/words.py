"""Numbers and lists, as they stand in a sentence."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    """For example "1 rank" or "3 ranks"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(parts: Iterable[object]) -> str:
    """For example "2, 5 and 9"."""
    *first, last = map(str, parts)
    return f"{', '.join(first)} and {last}" if first else last
