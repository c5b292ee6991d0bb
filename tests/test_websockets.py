"""WebSockets, with a real client, and with raw frames for what no client would send."""

import contextlib
import json
import os
import re
import signal
import time

import pytest
from harness import (
    PATIENCE_S,
    Project,
    begin_reply,
    head,
    process_status,
    read_reply,
    read_to_end,
    wait_for,
)
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync import client

pytestmark = pytest.mark.xdist_group("websockets")

APP = """
    import asyncio, json, os

    heard, sent, gates = {}, {}, {}

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            return
        name = scope["query_string"].decode()
        gate = gates.setdefault(name, asyncio.Event())
        if scope["type"] == "http":
            if scope["path"] == "/open":
                gate.set()
            await send({"type": "http.response.start", "status": 200})
            body = json.dumps({"heard": heard.get(name, []), "sent": sent.get(name, 0)})
            return await send({"type": "http.response.body", "body": body.encode()})

        assert await receive() == {"type": "websocket.connect"}
        match scope["path"]:
            case "/refuse":
                return await send({"type": "websocket.close"})
            case "/deny":
                await send({"type": "websocket.http.response.start", "status": 401})
                return await send({"type": "websocket.http.response.body", "body": b"Who?"})
            case "/broken":
                1 / 0
            case "/late":
                heard[name] = [await receive()]
                return
        protocol = (scope["subprotocols"] or [None])[-1]
        headers = [(b"x-pid", b"%d" % os.getpid())]
        await send({"type": "websocket.accept", "subprotocol": protocol, "headers": headers})
        match scope["path"]:
            case "/scope":
                keys = "type", "scheme", "subprotocols", "extensions", "method"
                text = json.dumps([scope.get(key) for key in keys])
                return await send({"type": "websocket.send", "text": text})
            case "/flood":
                for sent[name] in range(1, 257):
                    await send({"type": "websocket.send", "bytes": bytes(1 << 18)})
                return
            case "/chorus":
                messages = ({"type": "websocket.send", "text": c * 600_000} for c in "abc")
                return await asyncio.gather(*map(send, messages))
            case "/slow":
                await gate.wait()
        while (message := await receive())["type"] == "websocket.receive":
            if scope["path"] == "/slow":
                heard.setdefault(name, []).append(message.get("text") or len(message["bytes"]))
            elif (message.get("text") or "").startswith("close "):
                code = int(message["text"][6:])
                await send({"type": "websocket.close", "code": code, "reason": "é" * 100})
            elif message.get("text") == "raise":
                raise ValueError("on purpose")
            else:
                await send({**message, "type": "websocket.send"})
        heard.setdefault(name, []).append([message["code"], message["reason"]])
"""

UPGRADE = "Connection: keep-alive, Upgrade", "Upgrade: WebSocket"
KEY, VERSION = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==", "Sec-WebSocket-Version: 13"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("sockets")) as project:
        project.write("main.py", APP)
        yield project.serve("main:app")


def connect(server, path="/", **options):
    url = f"ws://127.0.0.1:{server.port}{path}"
    return client.connect(url, proxy=None, max_size=None, open_timeout=PATIENCE_S, **options)


def ending(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(PATIENCE_S)
    return closed.value.rcvd


def frame(first, payload=b""):
    """Masked with zeros."""
    size = len(payload)
    length = bytes([0x80 | size]) if size < 126 else b"\xff" + size.to_bytes(8, "big")
    return bytes([first]) + length + bytes(4) + payload


def open_raw(server, path="/", early=b""):
    connection = server.connect(head(path, *UPGRADE, KEY, VERSION) + early)
    with begin_reply(connection) as reply:
        assert reply.status == 101
    return connection


def heard(server, name):
    return server.get(f"/?{name}").json()["heard"]


def test_the_handshake(server):
    headers = {"X-Forwarded-Proto": "https"}
    with connect(server, "/scope", subprotocols=["a", "b"], additional_headers=headers) as socket:
        assert socket.subprotocol == "b"
        assert socket.response.headers["x-pid"] == str(server.replica_pids()[0])
        extensions = {"websocket.http.response": {}}
        assert json.loads(socket.recv()) == ["websocket", "wss", ["a", "b"], extensions, None]
        assert ending(socket).code == 1000


@pytest.mark.parametrize(
    ("path", "status", "body"),
    [("/refuse", 403, b""), ("/deny", 401, b"Who?"), ("/broken", 500, b"Internal Server Error")],
)
def test_a_refusal(server, path, status, body):
    with server.connect(head(path, *UPGRADE, KEY, VERSION)) as connection:
        reply = read_reply(connection)
    assert (reply.status, reply.body) == (status, body)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (head("/", *UPGRADE, VERSION), 400),
        (head("/", *UPGRADE, KEY, KEY, VERSION), 400),
        (head("/", *UPGRADE, KEY, VERSION, method="POST"), 400),
        (head("/", *UPGRADE, KEY, "Sec-WebSocket-Version: 8"), 426),
    ],
)
def test_a_bad_handshake(server, sent, status):
    with server.connect(sent) as connection:
        assert read_reply(connection).status == status


def test_messages_of_every_kind_come_back(server):
    with connect(server) as socket:
        for message in "", b"", "é😀", b"\xff", "€" * 300_000, os.urandom(16 << 20):
            socket.send(message)
            assert socket.recv() == message
        socket.send(["frag", "", "ments"])
        assert socket.recv() == "fragments"
        assert socket.ping(b"there?").wait(PATIENCE_S)


def test_tasks_that_send_at_once_do_not_mix_their_messages(server):
    with connect(server, "/chorus") as socket:
        assert sorted(socket) == [letter * 600_000 for letter in "abc"]


def test_close_codes_cross_both_ways_and_the_socket_is_logged(server):
    with connect(server, "/?theirs") as socket:
        socket.send("hello")
        socket.recv()
        socket.close(4001, "bye")
        assert socket.protocol.close_rcvd.code == 4001
    assert wait_for(lambda: heard(server, "theirs")) == [[4001, "bye"]]
    server.wait_for_log(r'"GET /\?\.\.\." 101 bytes=5 ')

    with connect(server, "/?ours") as socket:
        socket.send("close 4002")
        close = ending(socket)
    assert (close.code, close.reason) == (4002, "é" * 61)
    assert wait_for(lambda: heard(server, "ours"))[0][0] == 4002


@pytest.mark.parametrize(("text", "said"), [("raise", "on purpose"), ("close 12", "malformed")])
def test_an_apps_mistake_closes_with_1011(server, text, said):
    with connect(server, f"/mistake-{text[:5]}") as socket:
        socket.send(text)
        assert ending(socket).code == 1011
    server.wait_for_log(said)
    server.wait_for_log(f'"GET /mistake-{text[:5]}" 101 bytes=0 ')


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b"\x81\x01a", 1002),
        (frame(0x80, b"a"), 1002),
        (frame(0x01, b"\xe2\x82") + frame(0x80, b"a"), 1007),
        (b"\x82\xff" + ((16 << 20) + 1).to_bytes(8, "big") + bytes(4), 1009),
    ],
)
def test_a_bad_frame_closes_both_ends_with_its_code(server, sent, code):
    name = sent.hex()
    answer = read_to_end(open_raw(server, f"/?{name}", early=sent))
    assert answer[:4] == bytes([0x88, len(answer) - 2]) + code.to_bytes(2, "big")
    assert wait_for(lambda: heard(server, name))[0][0] == code


def test_a_ping_inside_a_message_and_a_close_with_no_code(server):
    connection = open_raw(server, "/slow?bare")
    connection.sendall(frame(0x01, b"a") + frame(0x89, b"?") + frame(0x80, b"b") + frame(0x88))
    server.get("/open?bare")
    assert read_to_end(connection) == b"\x8a\x01?\x88\x00"
    wait_for(lambda: heard(server, "bare") == ["ab", [1005, ""]])


def test_a_client_that_vanishes_is_heard_out(server):
    with open_raw(server, "/slow?gone") as connection:
        connection.sendall(frame(0x82, bytes(1 << 18)) + frame(0x81, b"last"))
    server.wait_for_counts(running=0)
    server.get("/open?gone")
    wait_for(lambda: heard(server, "gone") == [1 << 18, "last", [1006, ""]])


def test_a_client_that_leaves_before_it_is_accepted(server):
    server.wait_for_counts(running=0)
    with server.connect(head("/late?late", *UPGRADE, KEY, VERSION)):
        server.wait_for_counts(running=1)
    assert wait_for(lambda: heard(server, "late"))[0]["code"] == 1006


def test_an_app_that_does_not_receive_stops_its_client(server):
    message = frame(0x82, bytes(1 << 18))
    unsent = memoryview(message * 256)
    with open_raw(server, "/slow?pushing") as connection:
        connection.settimeout(0.5)
        with contextlib.suppress(TimeoutError):
            while unsent:
                unsent = unsent[connection.send(unsent) :]
        assert len(unsent) > 16 << 20
        server.get("/open?pushing")
        connection.settimeout(PATIENCE_S)
        connection.sendall(unsent)
        wait_for(lambda: heard(server, "pushing") == [1 << 18] * 256)


def test_a_client_that_does_not_read_stops_its_app(server):
    counts = [0]

    def has_stopped():
        counts.append(server.get("/?flooded").json()["sent"])
        return counts[-20:] == [counts[-1]] * 20 and counts[-1]

    with open_raw(server, "/flood?flooded") as connection:
        assert wait_for(has_stopped) < 192
        connection.sendall(frame(0x89, b"first") + frame(0x89, b"second"))
        received = read_to_end(connection)
    assert len(received) > 64 << 20 and b"\x8a\x06second" in received
    assert received.endswith(b"\x88\x02\x03\xe8")


def test_a_socket_holds_a_slot_outlives_timeouts_and_ends_with_its_replica(project):
    project.write("main.py", APP)
    limits = "--request-timeout", "1", "--hang-timeout", "1", "--max-ongoing-requests", "1"
    server = project.serve("main:app", *limits, "--drain-timeout", "0.5")
    with connect(server) as socket:
        began = time.monotonic()
        while time.monotonic() < began + 3.5:  # Past the least that a hang is given.
            assert server.get().status == 408
        socket.send("still here")
        assert socket.recv() == "still here"
        os.kill(int(socket.response.headers["x-pid"]), signal.SIGKILL)
        assert ending(socket).code == 1011

    wait_for(lambda: server.get().status == 200)
    with connect(server) as socket:
        server.process.terminate()
        assert ending(socket).code == 1001
    assert server.process.wait(PATIENCE_S) == 0
    assert not re.search("has hung|Traceback|in time", server.log())


def test_a_replica_that_is_replaced_closes_its_sockets_with_1012(project):
    project.write("main.py", APP)
    server = project.serve("main:app", "--max-requests", "1", "--drain-timeout", "0.5")
    with connect(server) as socket:
        assert ending(socket).code == 1012


INGRESS = """
    from fastapi import FastAPI, WebSocket
    from ray import serve

    api = FastAPI()

    @serve.deployment(graceful_shutdown_timeout_s=0.5)
    @serve.ingress(api)
    class Greeter:
        greeting = "Hello"

        @api.websocket("/greet/{name}")
        async def greet(self, socket: WebSocket, name: str):
            await socket.accept()
            while True:
                await socket.send_json([self.greeting, name, await socket.receive_text()])

    @serve.deployment
    def plain(request): ...

    app, other = Greeter.bind(), plain.bind()
"""


def test_a_serve_ingress_through_an_update(project):
    project.write("main.py", INGRESS)
    project.write(
        "serve.yaml",
        """
        applications:
        - {name: a, route_prefix: /a, import_path: main:app}
        - {name: b, route_prefix: /b, import_path: main:other}
        """,
    )
    server = project.serve("serve.yaml")
    for path in "/b", "/a/absent":
        with pytest.raises(InvalidStatus, match="403"):
            connect(server, path).close()
    with connect(server, "/a/greet/you") as socket:
        socket.send("!")
        assert json.loads(socket.recv()) == ["Hello", "you", "!"]
        project.write("main.py", INGRESS.replace("Hello", "Good day"))
        deployed = project.hotdesk("deploy", "serve.yaml")
        assert deployed.returncode == 0, deployed.stderr
        assert ending(socket).code == 1012
    with connect(server, "/a/greet/you") as socket:
        socket.send("!")
        assert json.loads(socket.recv())[0] == "Good day"
    server.wait_for_counts(running=0)
    assert "Traceback" not in server.log()


@pytest.mark.plain
def test_an_idle_socket_gives_back_the_room_of_its_largest_message(project):
    project.write("main.py", APP)
    server = project.serve("main:app")
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            socket = stack.enter_context(connect(server))
            socket.send(bytes(1 << 20))
            assert len(socket.recv(PATIENCE_S)) == 1 << 20
        wait_for(lambda: process_status(server.process.pid, "RssAnon") < 8 << 10, 10)
