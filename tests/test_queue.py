"""One queue for each deployment: no request waits while a replica could start it."""

import os
import signal
import time
from pathlib import Path

import pytest
from harness import head, is_alive, read_reply, wait_for

# Each is a handler that keeps its replica from running anything else.
BLOCKING = ["block", "yield-then-block"]


def enqueue(server, *paths):
    """Sends each once the one before it is waiting, and returns their connections."""
    connections = []
    for count, path in enumerate(paths, server.deployment()["waiting"] + 1):
        connections.append(server.connect(head(path)))
        server.wait_for_counts(waiting=count)
    return connections


def collect(connection):
    with connection:
        return read_reply(connection)


@pytest.mark.parametrize("how", [*BLOCKING, "await", "thread", "spin"])
def test_an_idle_replica_is_preferred_to_one_with_a_free_slot(puppet, how):
    server = puppet.serve("--replicas", "2")
    _, busy = puppet.hold(server, "a", how)
    served_by = []
    for _ in range(20):
        wait_for(lambda: sum(each["running"] for each in server.deployment()["replicas"]) == 1)
        served_by.append(server.get("/pid").json())
    # On a loaded machine an idle one may now and then be too slow to wake.
    assert served_by.count(busy) < (1 if how in BLOCKING else 10)


def test_an_idle_replica_that_is_slow_to_wake_is_waited_for_but_not_for_ever(puppet):
    server = puppet.serve("--replicas", "2")
    _, busy = puppet.hold(server, "a")
    [idle] = set(server.replica_pids()) - {busy}

    def was_waited_for():  # It is not, if it was stopped before it had gone to sleep.
        os.kill(idle, signal.SIGSTOP)
        reply = server.get("/pid")
        os.kill(idle, signal.SIGCONT)
        queue_ms, _ = reply.timing_ms()
        return reply.json() == busy and queue_ms >= 20

    wait_for(was_waited_for)


@pytest.mark.parametrize("how", BLOCKING)
def test_a_waiting_request_goes_to_the_first_replica_that_is_free(puppet, how):
    server = puppet.serve("--replicas", "2")
    puppet.hold(server, "a", how)
    _, second = puppet.hold(server, "b", how)
    waiting = enqueue(server, *["/pid"] * 4)
    puppet.open("b")
    assert [collect(each).json() for each in waiting] == [second] * 4


@pytest.mark.parametrize("how", BLOCKING)
def test_a_replica_takes_one_blocking_request_at_a_time_from_a_backlog(puppet, how):
    server = puppet.serve()
    puppet.hold(server, "a", "block")
    waiting = enqueue(server, *[f"/hold?name={name}&how={how}" for name in "bcd"])
    for left, done, name in (2, "a", "b"), (1, "b", "c"), (0, "c", "d"):
        puppet.open(done)
        puppet.wait_for(f"started {name}")
        server.wait_for_counts(running=1, waiting=left)
    puppet.open("d")
    assert [collect(each).status for each in waiting] == [200] * 3


def test_a_handler_behind_middleware_does_not_hoard_requests(project):
    project.write(
        "main.py",
        """
        import os, time
        from starlette.applications import Starlette
        from starlette.middleware.base import BaseHTTPMiddleware
        from starlette.responses import Response
        from starlette.routing import Route

        async def block(request):
            open(f"started-{request.url.query}", "w").close()
            while not os.path.exists(request.url.query):
                time.sleep(0.005)
            return Response()

        app = Starlette(routes=[Route("/", block)])
        for _ in range(2):
            app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call: call(request))
        """,
    )
    server = project.serve("main:app")
    first = server.later("GET", "/?a")
    wait_for((project.path / "started-a").exists)
    waiting = enqueue(server, "/?b", "/?c", "/?d", "/?e")
    project.write("a", "")
    wait_for((project.path / "started-b").exists)
    assert server.deployment()["waiting"] == 3
    for gate in "bcde":
        project.write(gate, "")
    assert [first.result().status, *(collect(each).status for each in waiting)] == [200] * 5


@pytest.mark.parametrize("how", ["await", "thread", "spin"])
def test_a_replica_whose_requests_have_suspended_takes_more(puppet, how):
    server = puppet.serve()
    held = [puppet.hold(server, name, how)[0] for name in "abc"]
    assert server.get("/pid").status == 200
    puppet.open(*"abc")
    assert [reply.result().status for reply in held] == [200] * 3


def test_a_replica_that_blocks_in_its_sleep_is_passed_over(puppet):
    server = puppet.serve("--replicas", "2")
    _, blocked = puppet.hold(server, "a", "await-then-block")
    puppet.open("a-first")
    puppet.wait_for("blocked a")
    # As the other grows busier, the blocked one comes to look the better choice.
    assert blocked not in [puppet.hold(server, name)[1] for name in "bcde"]


def test_more_requests_than_the_ring_holds_start_in_order(puppet):
    server = puppet.serve()
    puppet.hold(server, "a", "block")
    names = [str(number) for number in range(300)]
    waiting = enqueue(server, *[f"/pid?name={name}" for name in names])
    for connection in waiting[::3]:
        connection.close()
    del waiting[::3], names[::3]
    server.wait_for_counts(waiting=200)
    puppet.open("a")
    assert [collect(each).status for each in waiting] == [200] * 200
    assert puppet.started() == ["a", *names]


def test_a_replica_runs_more_requests_at_once_than_the_ring_holds(puppet):
    server = puppet.serve()
    puppet.hold(server, "a", "block")
    waiting = enqueue(server, *["/listen?name=b"] * 300)
    puppet.open("a")
    puppet.wait_for("started b", times=300)
    for connection in waiting:
        connection.close()
    puppet.wait_for("heard http.disconnect", times=300)


def test_connections_play_no_part_in_balancing(puppet):
    server = puppet.serve("--replicas", "4")
    connections = [server.connect(head("/pid")) for _ in range(4)]
    for name in "abc":
        for connection in connections:
            assert read_reply(connection).status == 200
        for connection in connections:
            connection.sendall(head(f"/hold?name={name}&how=block"))
        puppet.wait_for(f"started {name}", times=4)
        assert sorted(puppet.pids(f"started {name}")) == sorted(server.replica_pids())
        puppet.open(name)
    assert [collect(each).status for each in connections] == [200] * 4


def test_no_replica_runs_more_than_max_ongoing_requests(puppet):
    server = puppet.serve("--replicas", "2", "--max-ongoing-requests", "2")
    holders = [puppet.hold(server, name)[1] for name in "abcd"]
    assert sorted(holders) == sorted(server.replica_pids() * 2)
    [waiting] = enqueue(server, "/pid")
    puppet.open("c")
    assert collect(waiting).json() == holders[2]


@pytest.mark.parametrize("limit", [0, 2])
def test_requests_beyond_max_queued_requests_get_a_503(puppet, limit):
    server = puppet.serve("--max-ongoing-requests", "1", "--max-queued-requests", str(limit))
    held, _ = puppet.hold(server, "a")
    waiting = enqueue(server, *["/pid"] * limit)
    refused = server.get("/pid")
    assert refused.status == 503
    assert f"max_queued_requests={limit}" in refused.text

    puppet.open("a")
    assert held.result().status == 200
    assert [collect(each).status for each in waiting] == [200] * limit
    assert server.get("/pid").status == 200


def test_server_timing_tells_waiting_from_running(puppet):
    server = puppet.serve()
    held, _ = puppet.hold(server, "a", "block")
    [waiting] = enqueue(server, "/pid")
    began_s = time.monotonic()
    for _ in range(20):
        server.get("/-/healthz")
    held_ms = (time.monotonic() - began_s) * 1000
    puppet.open("a")
    (_, run_ms), (queue_ms, _) = held.result().timing_ms(), collect(waiting).timing_ms()
    assert min(run_ms, queue_ms) > held_ms


def test_concurrent_clients_each_get_their_own_answer(puppet):
    server = puppet.serve("--replicas", "3", "--no-access-log")
    contents = [b"%d," % number * (number * 7 % 3000) for number in range(600)]
    replies = [server.later("POST", "/echo", content) for content in contents]
    assert [reply.result().body for reply in replies] == contents
    server.wait_for_counts(requests=600, errors=0, waiting=0, running=0)


def test_the_queue_limit_holds_for_an_app_with_no_limit_on_its_slots(puppet):
    server = puppet.serve("--max-queued-requests", "1")
    blocker, _ = puppet.hold(server, "blocker", how="block")
    replies = []

    def one_is_refused():
        replies.append(server.later("GET", "/"))
        return any(reply.done() for reply in replies)

    wait_for(one_is_refused)
    puppet.open("blocker")
    assert blocker.result().status == 200
    assert {reply.result().status for reply in replies} == {200, 503}


def test_a_post_that_a_dead_replica_had_claimed_and_not_started_runs_once(puppet):
    def wait_for_state(pid, letter):
        wait_for(lambda: f") {letter} " in Path(f"/proc/{pid}/stat").read_text())

    server = puppet.serve()
    [replica], core = server.replica_pids(), server.process.pid
    assert server.get("/pid").status == 200
    wait_for_state(replica, "S")
    os.kill(replica, signal.SIGSTOP)
    wait_for_state(replica, "T")
    reply = server.later("POST", "/pid?name=a", bytes(20_000))  # Too large for the ring.
    server.wait_for_counts(waiting=1)

    os.kill(core, signal.SIGSTOP)  # So the replica claims it, and waits for its body.
    try:
        wait_for_state(core, "T")
        os.kill(replica, signal.SIGCONT)
        wait_for_state(replica, "S")
        os.kill(replica, signal.SIGKILL)
        wait_for(lambda: not is_alive(replica))
    finally:
        os.kill(core, signal.SIGCONT)
    assert reply.result().json() != replica
    assert puppet.started() == ["a"]
