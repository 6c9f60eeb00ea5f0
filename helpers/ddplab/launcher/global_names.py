"""The global names that a piece of code reads and binds.

They are found in its bytecode, since a function that is sent to a rank may have no source.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_READS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_NAME", "DELETE_GLOBAL")
_BINDS = ("STORE_NAME", "STORE_GLOBAL", "DELETE_NAME", "DELETE_GLOBAL")


@dataclass(frozen=True)
class GlobalNames:
    """`del name` both reads and binds the name."""

    read: tuple[str, ...]  # by the code or by its functions and classes, outermost first
    bound: frozenset[str]  # by the code itself
    bound_inside: frozenset[str]  # by its functions and classes, through `global`


def global_names(code: CodeType) -> GlobalNames:
    read: list[str] = []
    bound: set[str] = set()
    bound_inside: set[str] = set()
    for block in code_blocks(code):
        attributes: set[str] = set()  # in a class's body, the *_NAME instructions mean these first
        for instruction in dis.get_instructions(block):
            operation, name = instruction.opname, instruction.argval
            if operation in _READS and name not in attributes:
                read.append(name)
            if operation in _BINDS:
                inner = bound_inside if operation.endswith("GLOBAL") else attributes
                (bound if block is code else inner).add(name)
    return GlobalNames(tuple(dict.fromkeys(read)), frozenset(bound), frozenset(bound_inside))


def code_blocks(code: CodeType) -> Iterator[CodeType]:
    """`code`, and then that of the functions, classes and comprehensions in it, level by level."""
    blocks = [code]
    for block in blocks:
        yield block
        blocks.extend(constant for constant in block.co_consts if isinstance(constant, CodeType))
