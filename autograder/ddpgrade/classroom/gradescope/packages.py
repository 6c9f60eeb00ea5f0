"""What the autograder installs: the ddplab that is running now, and its libraries' versions."""

import base64
import contextlib
import csv
import hashlib
import io
import zipfile
from collections.abc import Collection, Mapping
from importlib import metadata

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ddpgrade.classroom.autograde.sandbox import PACKAGES

_WHEEL = b"Wheel-Version: 1.0\nGenerator: ddpgrade\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def own_wheel() -> tuple[str, bytes]:
    """The name and content of a wheel of both packages, be they installed or in a checkout."""
    installed = metadata.distribution("ddplab")
    name = f"ddplab-{installed.version}"
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for package in PACKAGES
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.relative_to(package).parts
    }
    for each in ("METADATA", "entry_points.txt"):
        files[f"{name}.dist-info/{each}"] = (installed.read_text(each) or "").encode()
    files[f"{name}.dist-info/WHEEL"] = _WHEEL

    record = io.StringIO()
    rows = [(path, _digest(content), len(content)) for path, content in files.items()]
    csv.writer(record).writerows([*rows, (f"{name}.dist-info/RECORD", "", "")])
    files[f"{name}.dist-info/RECORD"] = record.getvalue().encode()
    return f"{name}-py3-none-any.whl", zipped(files)


def pin(package: str) -> str:
    """The requirement for an installed package's release, without a build's suffix like +cpu."""
    return f"{package}=={Version(metadata.version(package)).public}"


def constraints() -> str:
    """A pip constraints file with the versions that are installed here."""
    names = {canonicalize_name(each.name) for each in metadata.distributions() if each.name}
    lines = []
    for name in sorted(names - {"ddplab"}):
        with contextlib.suppress(InvalidVersion, metadata.PackageNotFoundError):
            lines.append(f"{pin(name)}\n")
    return "".join(lines)


def zipped(files: Mapping[str, bytes], executable: Collection[str] = ()) -> bytes:
    """A zip that depends on nothing but the files' names and contents."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3  # Unix, or else the mode is ignored
            member.external_attr = (0o100755 if name in executable else 0o100644) << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def _digest(content: bytes) -> str:
    text = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode()
    return f"sha256={text.rstrip('=')}"
