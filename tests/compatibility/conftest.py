import tarfile

import pytest

from tests.compatibility.released import FIXTURES


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The release's files, unpacked. A test copies what it is going to change."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(FIXTURES / "files.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
