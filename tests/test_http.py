"""HTTP as a client sees it. `c/test_parser.c` has every refusal, under every split."""

import re
import resource
import socket
import uuid

import pytest
from harness import Project, head, read_reply, read_to_end, wait_for
from puppet import Puppet, body, sending, start

CHUNKED = head("/echo", "Transfer-Encoding: chunked", method="POST")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One for all tests that need no flags, which also shows that none of them harms it."""
    with Project(tmp_path_factory.mktemp("http")) as project:
        server = Puppet(project).serve()
        replicas = server.replica_pids()
        yield server
        assert server.replica_pids() == replicas


def ask(server, data):
    with server.connect(data) as connection:
        return read_reply(connection)


def post(content, *headers):
    return head("/echo", f"Content-Length: {len(content)}", *headers, method="POST") + content


def test_a_connection_serves_one_request_after_another(server):
    with server.connect() as connection:
        for content in b"one", b"", b"three":
            connection.sendall(post(content))
            assert read_reply(connection).body == content


@pytest.mark.parametrize(
    "sent",
    [
        head("/pid", "Connection: close"),
        head("/pid", version="1.0"),
        b"GET /pid HTTP/1.0\r\n\r\n",
        head(sending(start(200, (b"Connection", b"Close")), body())),
    ],
    ids=["client asks", "1.0", "1.0 with no host", "app asks"],
)
def test_a_connection_closes_after_its_last_reply(server, sent):
    answer = read_to_end(server.connect(sent + head("/pid")))
    assert answer.startswith(b"HTTP/1.1 200 OK\r\n")
    assert b"connection: close\r\n" in answer
    assert answer.count(b"HTTP/1.1") == 1


def test_http_1_0_may_ask_to_be_kept_alive(server):
    with server.connect() as connection:
        for _ in range(2):
            connection.sendall(head("/", "Connection: keep-alive", version="1.0"))
            reply = read_reply(connection)
            assert reply.headers["Connection"] == "keep-alive"
            assert reply.json()["http_version"] == "1.0"


def test_pipelined_requests_are_answered_in_order(server):
    contents = [b"%d" % number * 500 for number in range(100)]  # More than the core reads ahead.
    sent = b"".join(post(content) + b"\r\n" + head("/-/healthz") for content in contents)
    with server.connect(sent) as connection:
        for content in contents:
            assert read_reply(connection).body == content
            assert read_reply(connection).body == b"success"


def test_a_request_before_a_malformed_one_is_answered(server):
    with server.connect(post(b"good") + b"nonsense\r\n\r\n") as connection:
        assert read_reply(connection).body == b"good"
        assert read_reply(connection).status == 400


def test_chunks_are_joined_and_trailers_dropped(server):
    chunks = b"3;note=x\r\none\r\nA\r\n0123456789\r\n0\r\nX-Trailer: late\r\n\r\n"
    with server.connect(CHUNKED + chunks + CHUNKED.replace(b"/echo", b"/") + chunks) as connection:
        assert read_reply(connection).body == b"one0123456789"
        assert "x-trailer" not in dict(read_reply(connection).json()["headers"])


def test_a_request_may_arrive_a_byte_at_a_time(server):
    with server.connect() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in CHUNKED + b"2\r\nhi\r\n0\r\n\r\n":
            connection.sendall(bytes([byte]))
            server.get("/-/healthz")  # By its answer the core has read the byte.
        assert read_reply(connection).body == b"hi"


def test_a_client_that_expects_it_is_told_to_continue(server):
    interim = b"HTTP/1.1 100 Continue\r\n\r\n"
    with server.connect(post(b"late", "Expect: 100-continue")[:-4]) as connection:
        assert connection.recv(len(interim), socket.MSG_WAITALL) == interim
        connection.sendall(b"late")
        assert read_reply(connection).body == b"late"


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    sent = head("/echo", "Expect: 100-continue", f"Content-Length: {2**30 + 1}", method="POST")
    assert read_to_end(server.connect(sent)).startswith(b"HTTP/1.1 413 ")


@pytest.mark.parametrize(
    ("method", "status", "length"), [("HEAD", 200, "4"), ("GET", 204, None), ("GET", 304, "4")]
)
def test_some_replies_have_no_body_whatever_the_app_sends(server, method, status, length):
    path = sending(start(status, (b"content-length", b"4")), body(b"text"))
    with server.connect(head(path, method=method) + post(b"next")) as connection:
        reply = read_reply(connection, method)
        assert (reply.status, reply.headers["Content-Length"]) == (status, length)
        assert read_reply(connection).body == b"next"


def test_a_streamed_reply_to_head_has_no_chunks(server):
    path = sending(start(), body(b"one", more=True), body(b"two"))
    with server.connect(head(path, method="HEAD") + post(b"next")) as connection:
        assert read_reply(connection, "HEAD").status == 200
        assert read_reply(connection).body == b"next"


REFUSALS = {
    "not HTTP": (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", 400),
    "bare line feeds": (b"GET / HTTP/1.1\nHost: test\n\n", 400),
    "no host": (b"GET / HTTP/1.1\r\n\r\n", 400),
    "folded header": (head("/", "X-A: one", " two"), 400),
    "two framings": (post(b"0\r\n\r\n", "Transfer-Encoding: chunked"), 400),
    "bad chunk": (CHUNKED + b"zz\r\n", 400),
    "long URL": (head("/" + "a" * 70_000), 414),
    "unknown expectation": (head("/", "Expect: miracles"), 417),
    "large header": (head("/", "X-A: " + "a" * 70_000), 431),
    "many headers": (head("/", *["X-A: a"] * 300), 431),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
}


@pytest.mark.parametrize(("sent", "status"), REFUSALS.values(), ids=REFUSALS)
def test_a_malformed_request_is_refused_with_a_reason_and_harms_no_other(server, sent, status):
    with server.connect(post(b"half")[:-2]) as neighbour, server.connect(sent) as connection:
        reply = read_reply(connection)
        assert (reply.status, reply.headers["Connection"]) == (status, "close")
        assert reply.text.endswith(".")
        assert connection.recv(1) == b""
        neighbour.sendall(b"lf")
        assert read_reply(neighbour).body == b"half"


def test_an_offer_of_http_2_is_declined(server):
    assert ask(server, post(b"plain", "Connection: Upgrade", "Upgrade: h2c")).body == b"plain"


def test_the_scope_describes_the_request(server):
    sent = head("/scope/caf%C3%A9%2F?a=%20", "X-Twice: 1 ", "x-twice:2", "Empty:", method="PATCH")
    with server.connect(sent) as connection:
        reply = read_reply(connection)
        assert reply.json() == {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": "PATCH",
            "scheme": "http",
            "root_path": "",
            "path": "/scope/café/",
            "raw_path": "/scope/caf%C3%A9%2F",
            "query_string": "a=%20",
            "headers": [
                ["host", "test"],
                ["x-twice", "1"],
                ["x-twice", "2"],
                ["empty", ""],
                ["x-request-id", reply.headers["X-Request-ID"]],
            ],
            "client": list(connection.getsockname()),
            "server": ["127.0.0.1", server.port],
            "state": {},
        }


def test_a_head_too_large_for_the_ring_reaches_the_app(server):
    cookie = "c" * 60_000
    assert dict(server.get("/", {"Cookie": cookie}).json()["headers"])["cookie"] == cookie


def test_each_request_gets_an_id_of_its_own(server):
    ids = {server.get(path).headers["X-Request-ID"] for path in ["/", "/-/healthz"] * 5}
    assert [uuid.UUID(each).version for each in ids] == [4] * 10


@pytest.mark.parametrize(
    ("offered", "is_kept"), [("trace 7", True), ("x" * 128, True), ("x" * 129, False), ("é", False)]
)
def test_a_client_s_request_id_is_kept_if_it_is_usable(server, offered, is_kept):
    reply = server.get("/", {"X-Request-ID": offered})
    assert (reply.headers["X-Request-ID"] == offered) == is_kept
    assert dict(reply.json()["headers"])["x-request-id"] == reply.headers["X-Request-ID"]


def test_the_app_s_headers_are_kept_and_not_doubled(server):
    own = (b"Date", b"today"), (b"X-Request-ID", b"mine"), (b"Transfer-Encoding", b"chunked")
    cookies = (b"Set-Cookie", b"a=1"), (b"Set-Cookie", b"b=2")
    reply = server.get(sending(start(299, *own, *cookies), body(b"text")))
    assert (reply.status, reply.body) == (299, b"text")
    assert reply.headers.get_all("Set-Cookie") == ["a=1", "b=2"]
    for name, value in own:
        assert reply.headers.get_all(name.decode()) == [value.decode()]


def test_a_reply_has_the_date_and_its_timing(server):
    headers = server.get().headers
    assert re.fullmatch(r"\w{3}, \d\d \w{3} \d{4} \d\d:\d\d:\d\d GMT", headers["Date"])
    assert re.fullmatch(r"queue;dur=\d+\.\d{3}, run;dur=\d+\.\d{3}", headers["Server-Timing"])


BAD_REPLIES = {
    "nothing": ([], "ended before its response did"),
    "body first": ([body()], "came before"),
    "unknown message": ([{"type": "http.response.push"}], "unexpected ASGI message"),
    "no status": ([{"type": "http.response.start"}], "has no 'status'"),
    "status as text": ([start("200")], "TypeError"),
    "interim status": ([start(100), body()], "not from 200 to 999"),
    "huge status": ([start(2**32 + 200), body()], "not from 200 to 999"),
    "header as text": ([start(200, ("a", "b"))], "TypeError"),
    "line break in a value": ([start(200, (b"a", b"b\r\nc: d")), body()], "does not allow"),
    "space in a name": ([start(200, (b"a b", b"c")), body()], "does not allow"),
    "negative length": ([start(200, (b"content-length", b"-1")), body()], "not one number"),
    "two lengths": (
        [start(200, (b"content-length", b"0"), (b"content-length", b"1")), body()],
        "not one number",
    ),
    "short body": ([start(200, (b"content-length", b"5")), body(b"four")], "not as long"),
    "long body": ([start(200, (b"content-length", b"3")), body(b"four")], "not as long"),
    "body as text": ([start(200, (b"content-length", b"4")), body("four")], "TypeError"),
    "two starts": ([start(200, (b"content-length", b"0"))] * 2, "sent twice"),
}


@pytest.mark.parametrize(("messages", "fault"), BAD_REPLIES.values(), ids=BAD_REPLIES)
def test_a_bad_reply_becomes_a_500_and_the_log_says_why(server, messages, fault):
    with server.connect(head(sending(*messages)) + post(b"next")) as connection:
        reply = read_reply(connection)
        assert (reply.status, reply.text) == (500, "Internal Server Error")
        assert read_reply(connection).body == b"next"
    server.wait_for_log(rf"(?s)error: [^\n]*request {reply.headers['X-Request-ID']}.*{fault}")


def test_a_message_after_the_end_does_not_reach_the_client(server):
    path = sending(start(), body(b"whole"), body(b"extra"))
    with server.connect(head(path) + post(b"next")) as connection:
        assert read_reply(connection).body == b"whole"
        assert read_reply(connection).body == b"next"
    server.wait_for_log("sent after the response had ended")


def test_a_route_prefix_takes_whole_segments(puppet):
    server = puppet.serve("--route-prefix", "/api/v1", "--name", "mine")
    for path in "/api/v1", "/api/v1/", "/api/v1/scope/x?a=b", "/%61pi/v1", "http://test/api/v1":
        assert ask(server, head(path)).json()["root_path"] == "/api/v1"
    for path in "/", "/api", "/api/v10":
        reply = server.get(path)
        assert reply.status == 404
        assert f"Path '{path}' not found" in reply.text
    assert server.get("/-/routes").json() == {"/api/v1": "mine"}


def test_probes_are_answered_while_every_replica_is_blocked(puppet):
    server = puppet.serve("--replicas", "2")
    puppet.hold(server, "a", "block")
    puppet.hold(server, "b", "block")
    assert server.get("/-/healthz").text == "success"
    assert server.get("/-/routes").json() == {"/": "default"}
    assert server.deployment()["running"] == 2
    assert server.deployment()["requests"] == 0


def test_a_stalled_upload_holds_no_replica(puppet):
    server = puppet.serve("--max-ongoing-requests", "1")
    with server.connect(post(b"half")[:-2]), server.connect(b"GET / HT"):
        assert server.post("/echo", b"served").body == b"served"
        assert server.deployment()["running"] == 0


def test_connections_beyond_the_descriptor_limit_get_a_503(puppet):
    server = puppet.serve(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)))
    crowd = [server.connect() for _ in range(60)]
    reply = ask(server, b"")
    assert reply.status == 503
    assert "ulimit" in reply.text
    for connection in crowd:
        connection.close()
    wait_for(lambda: server.get().status == 200)
