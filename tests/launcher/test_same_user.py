"""Only this user's processes get through to a rank's debugger."""

import os
import socket
import sys

import pytest

from ddplab.launcher.same_user import is_held_by_this_user, is_this_user


@pytest.mark.parametrize("is_ours", [is_this_user, is_held_by_this_user])
def test_a_connection_is_ours_while_we_hold_it(is_ours):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        client = socket.create_connection(address)
        accepted, peer = server.accept()
        with accepted:
            assert is_ours(peer, address)
            client.close()  # Linux now lists it as root's, whoever wrote to it
            assert not is_ours(peer, address)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, the owner's processes are asked")
def test_the_owner_is_compared(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address, another = server.getsockname(), os.geteuid() + 1
        with socket.create_connection(address) as client:
            monkeypatch.setattr(os, "geteuid", lambda: another)
            assert not is_this_user(client.getsockname(), address)
