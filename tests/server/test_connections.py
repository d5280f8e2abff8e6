"""Clients that stall, against uvicorn in a thread, with the patience cut to half a second."""

import contextlib
import socket
import threading
import time

import pytest

from tests.support.servers import wait_until

uvicorn = pytest.importorskip("uvicorn")
HEAD = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 8\r\n\r\n"
SIZE = 2**22


async def app(scope, receive, send):
    while (message := await receive()).get("more_body"):
        pass
    if message["type"] == "http.request":
        size = 0 if scope["method"] == "GET" else SIZE
        headers = [(b"content-length", b"%d" % size)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": bytes(size)})


@pytest.fixture
def client(monkeypatch):
    """A connection to a server that is then asked to stop, and has to."""
    from jaxslide.cli.serve import _listen
    from jaxslide.server import connections

    monkeypatch.setattr(connections, "MAX_STALL_SECONDS", 0.5)
    monkeypatch.setattr(connections, "MAX_UPLOAD_SECONDS", 2)
    monkeypatch.setattr(connections, "_SECONDS_BETWEEN_CHECKS", 0.05)
    config = uvicorn.Config(app, http=connections.Connection, lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    with _listen("127.0.0.1", 0) as listener, socket.socket() as client:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        client.connect(listener.getsockname())
        wait_until(lambda: server.server_state.connections)
        yield client, server.server_state.connections
        server.should_exit = True
        thread.join(60)
        assert not thread.is_alive()


def count_bytes(client, pause=0.0):
    """Of one response's body."""
    total = 0
    with contextlib.suppress(ConnectionError):
        while total < SIZE and (data := client.recv(2**16)):
            total += data.count(0)
            time.sleep(pause)
    return total


@pytest.mark.parametrize("sent", [b"", HEAD[:20], HEAD + b"half", HEAD + b"complete"])
def test_a_client_that_stops_sending_or_never_reads_is_dropped(client, sent):
    client, connections = client
    client.sendall(sent)
    wait_until(lambda: not connections, 60)
    assert count_bytes(client) < SIZE


def test_a_slow_client_that_makes_progress_is_served(client):
    client, _ = client
    client.sendall(HEAD)
    for byte in b"complete":
        time.sleep(0.1)
        client.sendall(bytes([byte]))
    assert count_bytes(client, pause=0.015) == SIZE


def test_a_request_may_not_trickle_for_ever_but_a_connection_may_last(client):
    client, connections = client
    for _ in range(25):
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert client.recv(999).startswith(b"HTTP/1.1 200")
        time.sleep(0.1)
    with pytest.raises(ConnectionError):
        for byte in HEAD * 9:
            client.sendall(bytes([byte]))
            time.sleep(0.1)
    assert not connections
