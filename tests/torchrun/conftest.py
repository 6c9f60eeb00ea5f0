import pytest

from ddplab.torchrun import START_METHOD_VARIABLE


@pytest.fixture(params=["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def start_method(request, monkeypatch):
    """Runs a test on forked agents and on the stock command, by setting the default."""
    monkeypatch.setenv(START_METHOD_VARIABLE, request.param)
    return request.param
