"""Numbers, lists and tables as plain text."""

from collections.abc import Iterable, Sequence


def counted(count: int, noun: str) -> str:
    """For example "1 rank" or "3 ranks"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(parts: Iterable[object]) -> str:
    """For example "2, 5 and 9"."""
    *first, last = map(str, parts)
    return f"{', '.join(first)} and {last}" if first else last


def text_table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Rows in columns that are two spaces apart. A column that is empty takes no room."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width)
        for row in rows
    )
    return "\n".join((indent + line).rstrip() for line in lines)
