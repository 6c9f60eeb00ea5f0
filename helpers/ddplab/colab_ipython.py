"""Gives IPython 7, which Colab has, the one thing of IPython 8's that ddplab needs.

That is `shell.compile.format_code_name`, which tells the cell that a file name stands for.
"""

import linecache
from typing import Any


def name_cells(shell: Any) -> None:
    compiler = shell.compile
    if hasattr(compiler, "format_code_name"):
        return
    numbers, cache = _cells_so_far(shell), compiler.cache

    def numbered_cache(code: str, number: Any = 0, raw_code: str | None = None) -> str:
        name = cache(code, number, raw_code)
        numbers[name] = number
        return name

    def format_code_name(name: str) -> tuple[str, str] | None:
        return ("Cell", f"In[{numbers[name]}]") if name in numbers else None

    compiler.cache, compiler.format_code_name = numbered_cache, format_code_name


def _cells_so_far(shell: Any) -> dict[str, Any]:
    """By file name, the numbers of the cells that ran before ddplab was imported."""
    history = shell.history_manager.input_hist_parsed
    numbers = {source.strip(): number for number, source in enumerate(history)}
    return {
        name: numbers.get("".join(lines).strip(), 0)
        for name, (_, _, lines, _) in vars(linecache)["_ipython_cache"].items()
    }
