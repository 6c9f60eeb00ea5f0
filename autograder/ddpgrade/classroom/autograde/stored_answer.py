"""An answer as the kernel leaves it for the ranks. It is written and read only in the sandbox."""

import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ddplab.launcher import serialization
from ddplab.trace.sites import Source


@dataclass(frozen=True)
class StoredAnswer:
    """The pickled answer, and all else that ranks would have got from the kernel at that moment."""

    code: bytes
    sources: dict[str, Source]
    cwd: str
    path: list[str]
    environment: dict[str, str]
    modules: dict[Path, bytes]  # the student's own .py files, which a later cell may overwrite

    @classmethod
    def of(cls, answer: Any, folder: Path, labels: Mapping[str, str]) -> "StoredAnswer":
        packed = serialization.pack_call(answer, ())
        sources = {
            name: replace(source, label=labels.get(source.label, source.label))
            for name, source in packed.sources.items()
        }
        modules = {file: file.read_bytes() for file in folder.glob("*.py") if file.is_file()}
        return cls(packed.code, sources, os.getcwd(), list(sys.path), dict(os.environ), modules)

    def save(self) -> str:
        """The file's path, which is the same for the same answer."""
        content = pickle.dumps(self)
        file = _FOLDER / f"answer-{hashlib.sha256(content).hexdigest()}"
        file.write_bytes(content)
        return str(file)

    @staticmethod
    def load(file: str) -> "StoredAnswer":
        return pickle.loads(Path(file).read_bytes())

    def restore_surroundings(self) -> None:
        os.makedirs(self.cwd, exist_ok=True)
        os.chdir(self.cwd)
        sys.path[:] = self.path
        os.environ.clear()
        os.environ.update(self.environment)
        for file, content in self.modules.items():
            if not file.is_file() or file.read_bytes() != content:
                file.write_bytes(content)


_FOLDER = Path(tempfile.gettempdir())  # before a student's cell can change it


@dataclass(frozen=True)
class AnswerFile:
    """Stands for a stored answer in the judge. Sent to a rank, it becomes the answer itself."""

    file: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_answer, (self.file,)


def _load_answer(file: str) -> Any:
    return serialization.unpack_call(StoredAnswer.load(file).code)[0]
