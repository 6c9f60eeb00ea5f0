"""A real client of the Debug Adapter Protocol attaches to one rank."""

import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from ddplab import launch
from tests.programs import failure


class Client:
    def __init__(self, port, user=None):
        for _ in range(1200):
            self.socket = socket.socket()
            self.socket.settimeout(120)
            if user:  # which makes it that user's in the kernel's table, as if they had opened it
                os.fchown(self.socket.fileno(), user, user)
            with suppress(ConnectionRefusedError):
                self.socket.connect(("127.0.0.1", port))
                break
            self.socket.close()
            time.sleep(0.1)
        self.file, self.sequence = self.socket.makefile("rb"), 0

    def send(self, command, **arguments):
        self.sequence += 1
        request = {"seq": self.sequence, "type": "request", "command": command}
        body = json.dumps({**request, "arguments": arguments}).encode()
        self.socket.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    def until(self, **wanted):
        while True:
            length = int(self.file.readline().split(b":")[1])
            self.file.readline()
            message = json.loads(self.file.read(length))
            if wanted.items() <= message.items():
                return message.get("body")

    def ask(self, command, **arguments):
        self.send(command, **arguments)
        return self.until(request_seq=self.sequence)


def stops():
    dist.init_process_group("gloo", timeout=timedelta(seconds=1))
    value = torch.tensor(10 * dist.get_rank())
    breakpoint()
    dist.all_reduce(value)
    return value.item()


def test_the_chosen_rank_stops_and_nothing_times_out(capsys):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ThreadPoolExecutor() as pool:
        options = {"init": False, "timeout": 1, "debug_rank": 1, "debug_port": port}
        running = pool.submit(launch, stops, world_size=3, **options)
        if os.geteuid() == 0:
            stranger = Client(port, user=65534)
            with stranger.socket, stranger.file:
                assert stranger.file.read(1) == b""
        client = Client(port)
        with client.socket, client.file:
            client.ask("initialize", adapterID="test", pathFormat="path", linesStartAt1=True)
            client.send("attach", justMyCode=True)
            client.send("configurationDone")
            thread = client.until(event="stopped")["threadId"]
            frame = client.ask("stackTrace", threadId=thread)["stackFrames"][0]
            assert frame["name"] == "stops"

            def evaluate(expression):
                arguments = {"expression": expression, "frameId": frame["id"], "context": "repl"}
                return client.ask("evaluate", **arguments)["result"]

            assert evaluate("value.item()") == "10"
            sockets = psutil.Process(int(evaluate("__import__('os').getpid()"))).net_connections()
            assert {s.laddr.ip for s in sockets if s.laddr.port == port} == {"127.0.0.1"}
            evaluate("value.add_(1)")
            time.sleep(2.5)  # past the launch's timeout, and the group's
            client.send("continue", threadId=thread)
            assert running.result(120).results == [31, 31, 31]
    assert f"127.0.0.1:{port}" in capsys.readouterr().out


def test_a_bad_choice_is_refused():
    with pytest.raises(ValueError, match="from 0 to 1, not 2"):
        launch(stops, debug_rank=2)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ValueError, match="in use"):
        launch(stops, debug_rank=0, debug_port=taken.getsockname()[1])


def test_a_breakpoint_with_no_debugger_says_how_to_get_one(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    assert "debug_rank=0" in str(failure(lambda: breakpoint()))
