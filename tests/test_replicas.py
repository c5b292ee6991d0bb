"""Replicas that die, and what becomes of their requests."""

import os
import re
import signal
from pathlib import Path

import pytest
from harness import head, is_alive, read_reply, wait_for


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def wait_until_reaped(pid):
    wait_for(lambda: not Path(f"/proc/{pid}").exists())


def test_a_dead_replica_is_reaped_and_replaced(puppet):
    server = puppet.serve()
    [first] = server.replica_pids()
    kill(first)
    wait_until_reaped(first)
    assert server.get("/pid").json() != first
    server.wait_for_log(rf"default/app replica 1 \(pid {first}\) was killed by signal 9")
    assert len(puppet.pids("imported")) == 2


@pytest.mark.parametrize(
    ("method", "flags"), [("GET", []), ("HEAD", []), ("POST", ["--retries=1"])]
)
def test_a_safe_request_runs_again_on_another_replica(puppet, method, flags):
    server = puppet.serve(*flags)
    reply, first = puppet.hold(server, "a", method=method)
    kill(first)
    assert puppet.wait_for("started a", times=2) != first
    puppet.open("a")
    assert reply.result().status == 200


def test_an_unsafe_request_gets_a_502_with_the_cause(puppet):
    server = puppet.serve()
    reply, pid = puppet.hold(server, "a", method="POST")
    os.kill(pid, signal.SIGUSR1)
    assert reply.result().status == 502
    assert f"was killed by signal {signal.SIGUSR1:d}" in reply.result().text
    assert server.get("/pid").status == 200
    assert puppet.started() == ["a"]


def test_requests_that_were_waiting_lose_nothing(puppet):
    server = puppet.serve()
    _, pid = puppet.hold(server, "a", "block", method="POST")
    replies = [server.later("POST", "/echo", b"%d" % number) for number in range(5)]
    server.wait_for_counts(waiting=5)
    kill(pid)
    assert [reply.result().json() for reply in replies] == list(range(5))


def test_a_request_that_kills_replicas_gets_two_and_its_neighbour_is_served(puppet):
    server = puppet.serve()
    neighbour, _ = puppet.hold(server, "a")
    poison = server.later("GET", "/exit")
    puppet.wait_for("started a", times=2)
    puppet.open("a")
    assert neighbour.result().status == 200
    assert poison.result().status == 502
    assert "exited with status 3. Another had died with it before." in poison.result().text

    assert server.get("/pid").status == 200
    assert puppet.started() == ["a", "exit", "a", "exit"]
    for pid in puppet.pids("started exit"):
        wait_until_reaped(pid)


def test_a_repeated_request_runs_first_and_alone(puppet):
    server = puppet.serve()
    repeated, pid = puppet.hold(server, "a")
    puppet.open("hold-startup")
    kill(pid)
    puppet.wait_for("startup", times=2)
    with server.connect(head("/pid?name=b")) as later:
        server.wait_for_counts(waiting=2)
        puppet.close("hold-startup")
        puppet.wait_for("started a", times=2)
        for _ in range(20):
            assert server.deployment()["waiting"] == 1
        puppet.open("a")
        assert repeated.result().status == read_reply(later).status == 200
    assert puppet.started() == ["a", "a", "b"]


def test_a_repeated_request_does_not_join_a_busy_replica(puppet):
    server = puppet.serve("--replicas", "2")
    _, victim = puppet.hold(server, "b", "block")
    _, busy = puppet.hold(server, "a")
    kill(victim)
    assert puppet.wait_for("started b", times=2) != busy


def test_an_exception_is_never_retried(puppet):
    server = puppet.serve()
    replicas = server.replica_pids()
    assert server.get("/fail").status == 500
    assert puppet.started() == ["fail"]
    assert server.replica_pids() == replicas


def test_a_short_request_runs_on_a_new_replica_while_a_long_one_goes_on(puppet):
    server = puppet.serve("--replicas", "2")
    long, busy = puppet.hold(server, "a", "block")
    puppet.open("hold-startup")
    kill(*set(server.replica_pids()) - {busy})
    replacement = puppet.wait_for("startup", times=3)
    short = server.later("GET", "/pid")
    server.wait_for_counts(waiting=1)
    puppet.close("hold-startup")
    assert short.result().json() == replacement
    assert not long.done()


def test_a_replica_that_gets_sigterm_finishes_its_work_and_is_replaced(puppet):
    server = puppet.serve()
    reply, pid = puppet.hold(server, "a", method="POST")
    os.kill(pid, signal.SIGTERM)
    server.wait_for_log("got SIGTERM or SIGINT, and is draining")
    assert server.get("/pid").json() != pid
    puppet.open("a")
    assert reply.result().json() == pid
    assert puppet.wait_for("shutdown") == pid


def test_a_constructor_that_fails_later_is_tried_ever_more_rarely_until_it_works(puppet):
    server = puppet.serve()
    puppet.open("fail-startup")
    kill(*server.replica_pids())
    wait_for(lambda: server.log().count("trying again") >= 3)
    assert re.findall(r"trying again in (\S+) s", server.log())[:3] == ["0.1", "0.2", "0.4"]
    assert server.log().count("the weights are missing") == 1
    for path in "/pid", "/-/healthz":
        reply = server.get(path)
        assert reply.status == 503
        assert "fail to start" in reply.text

    puppet.close("fail-startup")
    wait_for(lambda: server.get("/-/healthz").status == 200)
    assert server.get("/pid").status == 200
    assert server.deployment()["failed_starts"] == 0


def test_a_replica_that_cannot_be_replaced_leaves_the_others_serving(puppet):
    server = puppet.serve("--replicas", "2")
    victim, survivor = server.replica_pids()
    puppet.open("fail-startup")
    kill(victim)
    server.wait_for_log("trying again")
    assert server.get("/pid").json() == survivor
    assert server.get("/-/healthz").status == 200


def test_what_a_replica_started_dies_with_it(puppet):
    server = puppet.serve()
    grandchild = server.get("/spawn").json()
    assert is_alive(grandchild)
    kill(*server.replica_pids())
    wait_until_reaped(grandchild)


def test_the_kernel_is_asked_to_kill_a_replica_before_the_core(puppet):
    server = puppet.serve()
    core, replica = (
        int(Path(f"/proc/{pid}/oom_score_adj").read_text())
        for pid in (server.process.pid, *server.replica_pids())
    )
    assert replica > core or replica == 1000


def test_a_replica_that_cannot_start_what_it_has_claimed_exits(project):
    project.write(
        "main.py",
        """
        import asyncio, os

        async def app(scope, receive, send):
            if scope["type"] == "http":
                while not os.path.exists("gate"):
                    await asyncio.sleep(0.01)
                asyncio.Task = None
                await send({"type": "http.response.start", "status": 200})
                await send({"type": "http.response.body"})
        """,
    )
    server = project.serve("main:app", "--max-ongoing-requests", "1")
    replies = [server.later("POST", "/") for _ in range(2)]
    server.wait_for_counts(running=1, waiting=1)
    project.write("gate", "")
    assert sorted(reply.result().status for reply in replies) == [200, 200]
