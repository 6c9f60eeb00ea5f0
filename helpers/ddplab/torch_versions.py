"""Which releases of torch ddplab runs on, and what to say about the others. It imports no torch."""

# `pyproject.toml` has the same floor, and docs/testing.md lists the builds that were tested.
OLDEST = "2.10"
NEWEST_TESTED = "2.14"
INSTALL_TESTED = f'pip install "torch=={NEWEST_TESTED}.*"'


def installed() -> str | None:
    from importlib import metadata  # which every rank would otherwise import

    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None


def is_older(version: str, release: str) -> bool:
    """Whether the version is from before a release, such as "2.13". Only two numbers count."""
    return _release(version) < _release(release)


def refusal(version: str | None) -> str | None:
    """Why this version won't do, if it is too old."""
    if version is None or not is_older(version, OLDEST):
        return None
    return (
        f"ddplab needs torch {OLDEST} or newer, and {version} is installed. "
        f"Install a tested release: {INSTALL_TESTED}"
    )


def note(version: str | None) -> str | None:
    """What to tell the user of a version that is newer than the tested ones."""
    if version is None or not is_older(NEWEST_TESTED, version):
        return None
    return (
        f"torch {version} is newer than {NEWEST_TESTED}, the last that ddplab was tested with. "
        f"If something fails, try {INSTALL_TESTED}"
    )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
