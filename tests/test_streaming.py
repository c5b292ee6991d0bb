"""Replies that leave in pieces."""

import http.client
import os
import signal
from concurrent.futures import wait

import pytest
from harness import begin_reply, head, read_reply, read_to_end, wait_for
from puppet import body, sending, start

PIECE_BYTES = 64 << 10


def flood_until_paused(puppet, server, pieces):
    """Returns a connection that is not being read, once its stream has stopped moving."""
    connection = server.connect(head(f"/flood?name=a&pieces={pieces}"))
    puppet.wait_for("sent a")

    def is_paused():
        before = puppet.pids("sent a")
        for _ in range(3):
            assert server.get("/pid").status == 200
        return puppet.pids("sent a") == before

    wait_for(is_paused)
    return connection


def test_each_piece_leaves_as_it_is_sent(puppet):
    server = puppet.serve()
    with server.connect(head("/drip?name=a")) as connection:
        answer = begin_reply(connection)
        assert answer.headers["Transfer-Encoding"] == "chunked"
        assert answer.read(6) == b"first\n"
        puppet.open("a")
        assert answer.read() == b"second\n"


def test_the_head_of_a_stream_does_not_wait_for_its_first_piece(puppet):
    server = puppet.serve()
    with server.connect(head(sending(start(201), "never"))) as connection:
        assert begin_reply(connection).status == 201


def test_an_empty_piece_does_not_end_a_stream(puppet):
    pieces = body(b"one", more=True), body(more=True), body(b"two", more=True), body()
    assert puppet.serve().get(sending(start(), *pieces)).body == b"onetwo"


def test_a_stream_to_http_1_0_ends_with_its_connection(puppet):
    puppet.open("a")
    sent = head("/drip?name=a", "Connection: keep-alive", version="1.0")
    answer = read_to_end(puppet.serve().connect(sent))
    assert b"connection: close\r\n" in answer
    assert answer.endswith(b"\r\n\r\nfirst\nsecond\n")


def test_a_slow_reader_pauses_its_own_stream_and_no_other(puppet):
    server = puppet.serve()
    with flood_until_paused(puppet, server, 1000) as connection:
        assert len(server.get("/flood?name=b&pieces=100").body) == 100 * PIECE_BYTES
        assert len(puppet.pids("sent a")) < 500  # The kernel's buffers take some.

        answer = begin_reply(connection)
        for number in range(1000):
            assert answer.read(PIECE_BYTES) == number.to_bytes(4, "big") * (PIECE_BYTES // 4)
        assert answer.read() == b""


def test_a_slow_reader_of_a_whole_reply_holds_no_slot(puppet):
    server = puppet.serve("--max-ongoing-requests", "1")
    content = bytes(20 << 20)
    sent = head("/echo", f"Content-Length: {len(content)}", method="POST") + content
    with server.connect(sent) as connection:
        server.wait_for_counts(requests=1)
        assert server.get("/pid").status == 200
        assert read_reply(connection).body == content


def test_a_reader_that_leaves_lets_a_paused_stream_run_to_its_end(puppet):
    server = puppet.serve()
    flood_until_paused(puppet, server, 1000).close()
    puppet.wait_for("sent a", times=1000)
    assert server.get("/pid").status == 200
    assert "error" not in server.log()


@pytest.mark.parametrize(
    "messages",
    [
        [start(), body(b"half", more=True)],
        [start(200, (b"content-length", b"9")), body(b"half", more=True), body()],
        [start(200, (b"content-length", b"9")), body(b"half", more=True), body(b"too long")],
    ],
    ids=["unfinished", "too short", "too long"],
)
def test_a_stream_that_goes_wrong_is_visibly_cut_short(puppet, messages):
    server = puppet.serve()
    with pytest.raises(http.client.IncompleteRead) as cut:
        server.get(sending(*messages))
    assert cut.value.partial == b"half"
    assert server.deployment()["errors"] == 1


def test_a_stream_to_http_1_0_is_cut_short_by_a_reset(puppet):
    sent = head(sending(start(), body(b"half", more=True)), version="1.0")
    with pytest.raises(ConnectionResetError):
        read_to_end(puppet.serve().connect(sent))


def test_a_stream_whose_replica_dies_is_cut_short_and_not_repeated(puppet):
    server = puppet.serve()
    reply = server.later("GET", "/drip?name=a")
    os.kill(puppet.wait_for("started a"), signal.SIGKILL)
    with pytest.raises(http.client.IncompleteRead):
        reply.result()
    assert server.get("/pid").status == 200
    assert puppet.started() == ["a"]


@pytest.mark.parametrize("status", [200, 204])
def test_a_client_that_leaves_with_the_whole_body_cancels_nothing(puppet, status):
    """Middleware sends all of the body, then says that it has ended, then runs background tasks."""
    server = puppet.serve()
    whole = {
        200: [start(200, (b"content-length", b"2")), body(b"o", more=True), body(b"k", more=True)],
        204: [start(204), body(more=True)],
    }
    assert server.get(sending(*whole[status], "a", body())).status == status
    assert server.wait_for_log(r'"GET /send\S*" (\d+)')[1] == str(status)
    puppet.open("a")
    puppet.wait_for("sent all")


def test_more_body_than_was_declared_does_not_reach_the_client(puppet):
    server = puppet.serve()
    path = sending(start(200, (b"content-length", b"4")), body(b"full", more=True), body(b"extra"))
    answer = read_to_end(server.connect(head(path, "Connection: close")))
    assert answer.endswith(b"\r\n\r\nfull")
    server.wait_for_log("(?s)error: .*Content-Length")


def test_a_reader_that_pauses_keeps_its_stream_although_others_wait(puppet):
    server = puppet.serve("--max-ongoing-requests", "1")
    with server.connect(head("/flood?name=paused&pieces=200")) as paused:
        reply = begin_reply(paused)
        waiting = server.later("GET", "/pid")
        server.wait_for_counts(waiting=1)
        assert not wait([waiting], timeout=5).done  # Buffers hide a listener's reading for longer.
        assert len(reply.read()) == 200 * PIECE_BYTES
        assert waiting.result().status == 200


def test_a_stream_that_was_repeated_does_not_keep_its_replica_to_itself(puppet):
    server = puppet.serve()
    messages = "first", start(), body(b"a", more=True), "second", body()
    stream = server.later("GET", sending(*messages))
    server.wait_for_counts(running=1)
    os.kill(server.replica_pids()[0], signal.SIGKILL)
    server.wait_for_log("was killed")
    puppet.open("first")
    assert server.get("/pid").status == 200
    puppet.open("second")
    assert stream.result().body == b"a"
