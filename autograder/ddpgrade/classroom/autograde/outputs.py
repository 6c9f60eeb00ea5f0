"""What is kept of a cell's output: a bounded amount, and nothing that a browser would run."""

import re
from dataclasses import dataclass, field
from typing import Any

from nbformat import NotebookNode
from nbformat.v4 import new_output

_CUT = "\n[The rest of this cell's output is left out.]\n"
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]+")


@dataclass
class Outputs:
    """Collects one cell's output messages, until there is no room left."""

    room: int  # in characters
    kept: list[NotebookNode] = field(default_factory=list)
    cut: bool = False

    def add(self, kind: str, content: dict[str, Any]) -> None:
        if self.cut or kind not in ("stream", "error", "display_data", "execute_result"):
            return
        if kind == "stream":
            name = "stderr" if content.get("name") == "stderr" else "stdout"
            self._print(name, self._fit(str(content.get("text", ""))))
        elif kind == "error":
            lines = self._fit("\n".join(map(str, content.get("traceback", [])))).split("\n")
            name, value = (str(content.get(key, ""))[:2000] for key in ("ename", "evalue"))
            self.room -= len(name) + len(value)
            self.kept.append(new_output("error", ename=name, evalue=value, traceback=lines))
        else:
            # Formgrader shows these in the instructor's browser, so HTML and scripts stay out.
            data = content.get("data", {})
            shown = {"text/plain": self._fit(str(data.get("text/plain", "")))}
            picture = str(data.get("image/png", ""))
            if len(picture) < self.room and _BASE64.fullmatch(picture) and "cut" not in content:
                shown["image/png"] = self._fit(picture)
            self.kept.append(new_output("display_data", data=shown))
        self.room -= 100  # so that empty outputs run out too
        if self.room <= 0 or "cut" in content:
            self.cut = True
            self._print("stdout", _CUT)

    def _fit(self, text: str) -> str:
        text = text[: max(self.room, 0)]
        self.room -= len(text)
        return text.encode(errors="replace").decode()

    def _print(self, name: str, text: str) -> None:
        if self.kept and self.kept[-1].get("name") == name:
            self.kept[-1].text += text
        else:
            self.kept.append(new_output("stream", name=name, text=text))
