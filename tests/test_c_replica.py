"""A replica written in C, on src/worker alone, serves as a Python one does."""

import os

import pytest
from commands import deploy_command
from harness import IS_SANITIZED, ROOT, Project, begin_reply, head, is_alive, open_files, wait_for
from hotdesk import spec
from puppet import Puppet

# Built from replicas/echo.c.
ECHO = ROOT / "build" / ("sanitized" if IS_SANITIZED else "main") / "echo_replica"
PIECE_BYTES = 64 << 10

pytestmark = pytest.mark.xdist_group("c_replica")


def serve(project, **options):
    """The echo is at /program, beside the app that a server needs in order to start."""
    server = Puppet(project).serve()
    reply = deploy_command(project, [ECHO], **options)
    assert reply.status == 200 and not reply.json().get("error"), reply.text
    return server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("echo")) as project:
        yield serve(project, slots=2)


def counts(server):
    return server.get("/program/counts").json()


def hold(server):
    """Returns the connection and the reply of a request that keeps its slot."""
    connection = server.connect(head("/program/hold"))
    return connection, begin_reply(connection)


@pytest.mark.parametrize("size", [0, 5, 100_000, 5 << 20])  # In the ring, fetched, and spilled.
def test_a_body_comes_back_whichever_way_it_travelled(server, size):
    body = os.urandom(size)
    reply = server.post("/program", body)
    assert (reply.status, reply.body == body) == (200, True)
    wait_for(lambda: "(deleted)" not in str(open_files(reply.headers["X-Pid"])))


def test_a_stream_waits_for_credit_and_keeps_its_order(server):
    before = counts(server)["paused"]
    with server.connect(head("/program/stream/256")) as connection:
        wait_for(lambda: counts(server)["paused"] > before)
        with connection.makefile("rb") as stream:
            while stream.readline() != b"\r\n":
                pass
            body = bytearray()
            while size := int(stream.readline(), 16):
                body += stream.read(size + 2)[:-2]
    assert body == b"".join(bytes([number]) * PIECE_BYTES for number in range(256))


def test_slots_limit_its_requests_and_a_client_that_leaves_frees_one(server):
    before = counts(server)["cancelled"]
    held = [hold(server), hold(server)]
    waiting = server.later("GET", "/program/counts")
    wait_for(lambda: server.deployment(1)["waiting"] == 1)
    for each in held[0]:
        each.close()
    assert waiting.result().json()["cancelled"] == before + 1
    for each in held[1]:
        each.close()
    wait_for(lambda: counts(server)["cancelled"] == before + 2)


def test_a_request_that_ends_with_no_reply_fails_alone(server):
    pid = server.get("/program").headers["X-Pid"]
    assert server.get("/program/fail").status == 500
    assert server.get("/program").headers["X-Pid"] == pid


def test_several_replicas_share_the_queue_and_drain_cleanly(project):
    server = serve(project, scaling=spec.Scaling(min_replicas=3, max_replicas=3))
    held = [hold(server) for _ in range(3)]
    assert len({reply.headers["X-Pid"] for _, reply in held}) == 3

    assert server.stop() == 0
    for connection, reply in held:
        with connection, reply:
            assert reply.read() == b"stopping"
    assert server.log().count("the echo has drained, with 0 running") == 3
    assert "warning" not in server.log()


def test_a_replica_that_fails_its_health_checks_is_replaced(project):
    server = serve(project, health_check_period_s=0.05)
    pid = server.get("/program/sicken").headers["X-Pid"]
    server.wait_for_text("the echo is sick")
    wait_for(lambda: not is_alive(pid))
    assert server.get("/program").headers["X-Pid"] != pid
