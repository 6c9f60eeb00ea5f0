"""A hidden test's headline, cut down to words that stand in its check's source.

Ranks see a hidden test's inputs, and can put them in anything that they return or raise. So the
feedback gets one of the check's own sentences, with "…" for whatever was filled into it.
"""

import ast
import functools
import re
from collections.abc import Iterator
from pathlib import Path

from ddpgrade import kit

_BLANK = "…"
FALLBACK = "it fails on the hidden test's inputs."
_LONGEST = 300

Sentence = tuple[str, ...]  # its fixed parts; something is filled in between each two


def fixed_wording(mistake: str, check_file: Path) -> str:
    sentences, phrases = _wording(check_file)
    for sentence in sentences if len(mistake) <= _LONGEST else ():
        # The first group is for words that a check puts before another's verdict.
        if found := re.fullmatch("(.*?)" + "(.*?)".join(map(re.escape, sentence)), mistake):
            lead, *filled = (part if part in phrases else _BLANK for part in found.groups())
            rest = (fill + part for fill, part in zip(filled, sentence[1:], strict=True))
            return "".join([lead.replace(_BLANK, f"{_BLANK} "), sentence[0], *rest])
    return FALLBACK


@functools.cache
def _wording(check_file: Path) -> tuple[list[Sentence], set[str]]:
    """The sentences beside a check and in the kit, longest first, and their plain phrases."""
    files = [*check_file.parent.glob("*.py"), *Path(kit.__path__[0]).glob("*.py")]
    strings = {each for file in files for each in _strings(ast.parse(file.read_bytes()))}
    sentences = [
        each for each in strings if re.search("[a-z]{2}", "".join(each)) and each[-1].endswith(".")
    ]
    phrases = {each[0] for each in strings if len(each) == 1 and not each[0].isdigit()}
    return sorted(sentences, key=lambda each: (-len("".join(each)), each)), phrases | {""}


def _strings(node: ast.AST) -> Iterator[Sentence]:
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield (node.value,)
    elif isinstance(node, ast.JoinedStr):
        parts = [""]
        for value in node.values:
            if isinstance(value, ast.Constant):
                parts[-1] += str(value.value)
            else:
                parts.append("")
        yield tuple(parts)
        children = [value for value in node.values if not isinstance(value, ast.Constant)]
    for child in children:
        yield from _strings(child)
