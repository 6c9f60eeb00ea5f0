"""Reading one TOML table strictly, so that an author's slip is named and never ignored."""

import difflib
from collections.abc import Iterable
from typing import Any, NoReturn

REQUIRED: Any = object()
_KINDS = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


class QuestionError(ValueError):
    """A questions file can't be used, or has no such question. The text says where and why."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]  # IPython shows this in place of our frames


class Table:
    def __init__(self, values: object, place: str, keys: Iterable[str]) -> None:
        self.place = place
        if not isinstance(values, dict):
            self.fail(f"this must be a table, not {values!r}.")
        self.values: dict[str, Any] = values
        known = list(keys)
        for key in values:
            if key not in known:
                close = difflib.get_close_matches(key, known, 1)
                advice = f"Did you mean `{close[0]}`?" if close else f"Use {', '.join(known)}."
                self.fail(f"there is no key `{key}` here. {advice}")

    def fail(self, cause: str) -> NoReturn:
        raise QuestionError(f"{self.place}: {cause}") from None

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        if key not in self.values:
            if default is REQUIRED:
                self.fail(f"`{key}` is missing.")
            return default
        if type(self.values[key]) is not kind:
            self.fail(f"`{key}` must be {_KINDS[kind]}, not {self.values[key]!r}.")
        return self.values[key]

    def text(self, key: str, default: Any = REQUIRED) -> str:
        value = self.get(key, str, default).strip("\n").rstrip()
        if default is REQUIRED and not value:
            self.fail(f"`{key}` is empty.")
        return value

    def texts(self, key: str, default: Any = REQUIRED) -> tuple[str, ...]:
        values = self.get(key, list, default)
        if not all(isinstance(value, str) and value.strip() for value in values):
            self.fail(f"`{key}` must be a list of texts, not {values!r}.")
        return tuple(value.strip() for value in values)
