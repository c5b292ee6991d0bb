"""Requests and replies of a server that stays up, with clients that stay to the end."""

import json
import os
import signal
import zlib

from differential.client import http_case, json_case
from differential.uvicorn.watching import (
    catch_up,
    close_of,
    connect,
    end_of_socket,
    events,
    facets,
    open_gate,
    outcome,
    outcome_of,
    story,
    wait_for,
    wait_for_event,
    websocket,
)
from harness import begin_reply, head, read_reply

_PLAIN_FIELDS = "type", "http_version", "scheme", "root_path", "path", "raw_path", "query_string"
_TARGETS = "/a%2Fb%20c?d=%20+e", "/%C3%A9", "/%ff%zz%", "//a/../b/.", "/a?", "/a?b?c", "/a;b=c"
_ERRORS = (
    *("SystemExit", "KeyboardInterrupt", "CancelledError", "GeneratorExit", "StopIteration"),
    *("StopAsyncIteration", "MemoryError", "BrokenPipeError", "BaseException", "unprintable"),
    *("surrogate", "cancel", "thread-SystemExit", "thread-KeyboardInterrupt"),
)


def _scope(client, *words, **options):
    with connect(client, head(*words, **options)) as connection:
        return json.loads(read_reply(connection).body), connection.getsockname()


def _fields(names, *words, **options):
    return lambda client: list(map(_scope(client, *words, **options)[0].get, names))


def _describe(client, scope, address):
    return {
        "fields": {name: scope[name] for name in (*_PLAIN_FIELDS, "state")},
        "addresses": [scope["client"] == [*address], scope["server"] == ["127.0.0.1", client.port]],
        "asgi": scope["asgi"],
        "extensions": sorted(scope.get("extensions") or {}),
    }


def _http_scope(client):
    sent = "X-Twice: 1", "Cookie: a=1", "x-twice:  2 \t", "Cookie: b=2", "X-Empty:", "X_Odd: é"
    scope, address = _scope(client, "/a/b?c=d", *sent, "Connection: keep-alive")
    return {
        **_describe(client, scope, address),
        "headers": scope["headers"][: len(sent) + 2],
        "added headers": [name for name, _ in scope["headers"][len(sent) + 2 :]],
    }


def _websocket_scope(client):
    with websocket(client, "/a%20b?c=d", subprotocols=["one", "two"]) as peer:
        scope = json.loads(peer.recv())
        return {
            **_describe(client, scope, peer.local_address),
            "handshake": [scope["subprotocols"], peer.subprotocol, peer.response.headers["x-mine"]],
        }


def _forwarded(client):
    scope, _ = _scope(
        client, "/", "X-Forwarded-For: 192.0.2.1, 192.0.2.2", "X-Forwarded-Proto: https"
    )
    return [scope["client"], scope["scheme"]]


def _chunked(client):
    start = head("/digest", "Transfer-Encoding: chunked", method="POST")
    with connect(client, start + b"2;a=b\r\nte\r\n2\r\nxt\r\n0\r\nX-Sum: 1\r\n\r\n") as connection:
        return outcome(connection)


def _expecting(client):
    start = head("/digest", "Expect: 100-continue", "Content-Length: 4", method="POST")
    with connect(client, start) as connection:
        interim = connection.recv(100)
        connection.sendall(b"text")
        return [interim.decode(), outcome(connection)]


def _in_a_row(*paths):
    """On one connection, each sent before the first is answered."""

    def case(client):
        with connect(client, b"".join(map(head, paths))) as connection:
            return [outcome(connection) for _ in paths]

    return case


def _gated(name):
    """The app goes on once the client has the reply's head."""

    def case(client):
        with connect(client, head(f"/{name}?{name}")) as connection:
            reply = begin_reply(connection)
            open_gate(client, name)
            return [reply.status, reply.read().decode()]

    return case


def _with_story(case, topic):
    return lambda client: [case(client), story(client, topic)]


def _reply_headers(client):
    reply = client.request("/headers")
    mine = [(name.lower(), value) for name, value in reply.headers.items()]
    return [reply.status, [each for each in mine if each[0] in ("set-cookie", "x-empty", "x-odd")]]


def _closing(client):
    with connect(client, head("/header?connection=close")) as connection:
        return [outcome(connection), connection.recv(1) == b""]


def _checksum(path):
    return lambda client: zlib.crc32(client.request(path).body)


def _beside_a_neighbour(path, neighbour):
    """One request fails while another runs. That one, and the process, must not notice."""

    def case(client):
        topic, pid = path.replace("/", "-").replace("?", "-"), catch_up(client)
        with connect(client, head(f"{neighbour}?{topic}")) as connection:
            wait_for_event(client, topic)
            failed = outcome_of(path)(client)
            open_gate(client, topic)
            return [failed, outcome(connection), catch_up(client) == pid]

    return case


def _echo(client):
    messages = ["é", b"\xff", "", b"", "x" * 200_000]
    with websocket(client, "/echo?echo") as peer:
        for message in [*messages, iter(["in ", "pieces"])]:
            peer.send(message)
        seen = [peer.recv() == message for message in [*messages, "in pieces"]]
        peer.close(4000, "done")
    return [seen, story(client, "echo")]


def _signal_to_the_worker(number):
    def case(client):
        os.kill(pid := catch_up(client), number)
        return [wait_for(lambda: events(client, number.name)), catch_up(client) == pid]

    return case


def _rewrapped(how):
    def case(client):
        reply = outcome_of(f"/rewrap?{how}")(client)
        if reply != 500:
            wait_for(lambda: all(f"{who} by {how}\n" in client.log() for who in ("é", "a child")))
        return reply

    return case


RAW = {
    **facets(
        "scope",
        _http_scope,
        ["fields", "addresses", "asgi", "extensions", "headers", "added headers"],
    ),
    **facets(
        "WebSocket scope",
        _websocket_scope,
        ["fields", "addresses", "asgi", "extensions", "handshake"],
    ),
    "lifespan scope": lambda client: events(client, "lifespan"),
    **{f"target {each}": _fields(_PLAIN_FIELDS[-3:], each) for each in _TARGETS},
    "absolute target": _fields(_PLAIN_FIELDS[-3:], "http://test/a?b"),
    "OPTIONS *": lambda client: client.request("*", method="OPTIONS").status,
    "a rare method": _fields(["method"], "/", method="PROPFIND"),
    "HTTP/1.0": _fields(["http_version"], "/", version="1.0"),
    "forwarded": _forwarded,
    "state is copied for each request": _in_a_row("/state?one", "/state?two"),
    "context variables": lambda client: [client.request("/context").json() for _ in range(2)],
    "no body": http_case("/digest"),
    "large body": http_case("/digest", bytes(range(256)) * 20_000),
    "chunked body": _chunked,
    "100-continue": _expecting,
    "a cancelled receive": http_case("/give_up_a_receive", b"text"),
    "receive waits for the reply's end": _with_story(
        _gated("listen_past_the_reply"), "listen_past_the_reply"
    ),
    **{f"status {each}": outcome_of(f"/status?{each}") for each in (204, 299, 304, 503)},
    "HEAD": outcome_of("/status?200", method="HEAD"),
    "pipelining": _in_a_row("/status?201", "/status?204", "/status?202"),
    "a stream to HTTP/1.0": outcome_of("/header?a=b", version="1.0"),
    "reply headers": _reply_headers,
    "the app closes the connection": _closing,
    "the app says chunked": outcome_of("/header?transfer-encoding=chunked"),
    "the right length": outcome_of("/header?content-length=4"),
    "too long a body": outcome_of("/header?content-length=3"),
    "too short a body": outcome_of("/header?content-length=5"),
    "a line break in a header": outcome_of("/split_header"),
    "a small buffer is reused": _checksum("/reuse_a_buffer?10"),
    "a large buffer is reused": _checksum("/reuse_a_buffer?300000"),
    "the head leaves before the body": _gated("head_first"),
    "no reply": outcome_of("/no_reply"),
    "half a reply": outcome_of("/half_a_reply"),
    "an error in mid-reply": outcome_of("/half_a_reply?raise"),
    "an error after the reply": outcome_of("/raise_after_the_reply"),
    "messages out of turn": _with_story(outcome_of("/out_of_turn?turn"), "turn"),
    **{f"raises {each}": _beside_a_neighbour(f"/fail?{each}", "/deaf") for each in _ERRORS},
    "WebSocket echo": _echo,
    **{
        f"WebSocket {each}": end_of_socket(f"/end_socket?{each}")
        for each in (
            *("new-close", "new-respond", "new-return", "new-SystemExit"),
            *("open-close", "open-return", "open-SystemExit"),
        )
    },
    "surroundings": json_case("/surroundings"),
    "children": json_case("/children"),
    **{f"process pool by {each}": json_case(f"/process_pool?{each}") for each in ("fork", "spawn")},
    "SIGALRM": json_case("/alarm"),
    "a handler set at import": _signal_to_the_worker(signal.SIGUSR1),
    "a handler set on the loop": _signal_to_the_worker(signal.SIGUSR2),
    **{
        f"sys.stdout by {each}": _rewrapped(each)
        for each in ("reconfigure", "raw", "codecs", "buffer", "detach", "descriptor")
    },
}


def _tasks(prefix):
    """The reply is whole while the tasks still wait."""

    def case(client):
        topic = f"tasks{prefix.replace('/', '-')}"
        with connect(client, head(f"{prefix}/tasks?{topic}")) as connection:
            reply = outcome(connection)
            open_gate(client, topic)
            return [reply, story(client, topic)]

    return case


def _redirect(client):
    reply = client.request("/wrapped/where?a=b", None, {"Host": "test"})
    return [reply.status, reply.headers["Location"]]


def _framework_socket(client):
    with websocket(client, "/socket?socket") as peer:
        greeting = close_of(peer)
    return [greeting, story(client, "socket")]


_FORM = b'--e\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n--e--\r\n'

FRAMEWORKS = {
    "URLs and state": outcome_of("/where/"),
    "a pool that the import used": outcome_of("/pool"),
    "a mounted app's redirect": _redirect,
    "upload": http_case(
        "/wrapped/upload",
        _FORM % bytes(2 << 20),
        {"Content-Type": "multipart/form-data; boundary=e"},
    ),
    "a range of a file": outcome_of("/file", "Range: bytes=3-10"),
    "sys.exit in a def route": _beside_a_neighbour("/exit", "/starlette/plain"),
    "Starlette's WebSocket": _framework_socket,
    **{
        f"{title}: {name}": case
        for title, prefix in (("FastAPI", ""), ("BaseHTTPMiddleware", "/wrapped"))
        for name, case in {
            "background tasks": _tasks(prefix),
            "StopIteration": _beside_a_neighbour(f"{prefix}/exhausted", "/starlette/plain"),
            "a stream that fails": outcome_of(f"{prefix}/broken_stream"),
        }.items()
    },
}
