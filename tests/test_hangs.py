"""A replica that hangs is replaced at a limit. One that is only slow is left alone."""

import os
import signal

import pytest
from harness import is_alive, wait_for
from puppet import body, sending, start


@pytest.mark.parametrize("how", ["block", "thread"])
def test_a_hung_replica_gets_no_work_and_is_replaced_at_the_limit(puppet, how):
    server = puppet.serve("--replicas", "2", "--hang-timeout", "1", "--max-ongoing-requests", "1")
    reply, hung = puppet.hold(server, "forever", how=how)
    puppet.open("quick")
    while is_alive(hung):
        assert int(server.get("/hold?name=quick").body) != hung

    assert (reply.result().status, "--hang-timeout" in reply.result().text) == (504, True)
    assert puppet.pids("started forever") == [hung]  # A hang is not repeated.
    wait_for(lambda: len(set(server.replica_pids()) - {hung}) == 2)
    server.wait_for_text("has hung")


def test_a_call_that_ends_when_it_is_cancelled_costs_no_replica(puppet):
    server = puppet.serve("--hang-timeout", "0.2")
    reply, pid = puppet.hold(server, "first")
    assert reply.result().status == 504
    # Enough of them to outlast the grace that the first one had.
    for number in range(12):
        reply, same = puppet.hold(server, f"later-{number}")
        assert (reply.result().status, same) == (504, pid)


def test_a_call_whose_client_has_timed_out_may_go_on_until_the_limit(puppet):
    server = puppet.serve("--request-timeout", "0.2", "--hang-timeout", "3")
    reply, pid = puppet.hold(server, "forever", how="block")
    assert reply.result().status == 408
    assert is_alive(pid)
    wait_for(lambda: not is_alive(pid))
    server.wait_for_text("has hung")


@pytest.mark.parametrize("more", ["", "yes"])
def test_a_replica_that_blocks_once_its_reply_has_begun_is_replaced(puppet, more):
    server = puppet.serve("--hang-timeout", "0.5", "--drain-timeout", "0.1")
    (stuck,) = server.replica_pids()
    server.later("GET", f"/stick?more={more}")
    wait_for(lambda: not is_alive(stuck))
    server.wait_for_text("has hung")
    assert int(server.get("/pid").body) != stuck


def test_a_quiet_stream_is_no_hang(puppet):
    server = puppet.serve("--hang-timeout", "0.5", "--max-ongoing-requests", "2")
    stream = server.later("GET", "/drip?name=quiet")
    puppet.wait_for("started quiet")
    for _ in range(6):
        assert server.get("/hold?name=never").status == 504
    puppet.open("quiet")
    assert stream.result().body == b"first\nsecond\n"
    assert "has hung" not in server.log()


def test_a_replica_that_stops_while_idle_is_replaced(puppet):
    server = puppet.serve("--hang-timeout", "0.5")
    (stopped,) = server.replica_pids()
    os.kill(stopped, signal.SIGSTOP)
    puppet.open("quick")
    assert int(server.get("/hold?name=quick").body) != stopped


def test_holding_the_gil_is_no_hang_without_a_health_check_but_being_stopped_is(project):
    project.write(
        "main.py",
        """
        import ctypes, os
        from ray import serve

        @serve.deployment(health_check_period_s=0.05, health_check_timeout_s=0.1)
        class Slow:
            def __call__(self, request):
                ctypes.PyDLL(None).sleep(int(request.query_params["seconds"]))
                return os.getpid()

        app = Slow.bind()
        """,
    )
    server = project.serve("main:app")
    pid = server.get("/?seconds=2").json()
    assert server.get("/?seconds=0").json() == pid
    os.kill(pid, signal.SIGSTOP)
    assert server.get("/?seconds=0").json() != pid
    server.wait_for_text("its process is stopped")


def test_a_deadlock_fails_the_health_check_and_a_start_that_hangs_is_tried_again(project):
    project.write(
        "main.py",
        """
        import os, threading
        from ray import serve

        @serve.deployment(
            health_check_period_s=0.05,
            health_check_timeout_s=0.5,
            graceful_shutdown_timeout_s=0,
            max_constructor_retry_count=1,
        )
        class Model:
            def __init__(self):
                if os.path.exists("stall"):
                    os.unlink("stall")
                    threading.Event().wait()

            def check_health(self):
                pass

            def __call__(self, request):
                if request.url.path == "/deadlock":
                    open("stall", "w").close()
                    threading.Event().wait()
                return os.getpid()

        app = Model.bind()
        """,
    )
    server = project.serve("main:app", "--hang-timeout", "10")
    pid = server.get().json()
    reply = server.get("/deadlock")
    assert (reply.status, "did not finish" in reply.text) == (502, True)
    assert server.get().json() != pid
    server.wait_for_text("it could not begin within health_check_timeout_s")
    server.wait_for_text("had not started after 10 s")


def test_background_tasks_that_keep_every_slot_are_a_hang(puppet):
    server = puppet.serve("--hang-timeout", "0.5", "--max-ongoing-requests", "1")
    (clogged,) = server.replica_pids()
    assert server.get(sending(start(), body(), "never")).status == 200
    assert server.get("/pid").json() != clogged


@pytest.mark.parametrize("answer", ["", "yes"])
def test_a_failed_request_whose_thread_hangs_is_a_hang(puppet, answer):
    server = puppet.serve("--hang-timeout", "0.5", "--max-ongoing-requests", "1")
    (stuck,) = server.replica_pids()
    assert server.get(f"/abandon?name=never&answer={answer}").status == (200 if answer else 500)
    assert int(server.get("/pid").body) != stuck
    server.wait_for_log("has hung")


def test_a_failed_request_whose_thread_ends_is_none(puppet):
    server = puppet.serve("--hang-timeout", "0.5", "--max-ongoing-requests", "1")
    (pid,) = server.replica_pids()
    assert server.get("/abandon?name=first&answer=yes").status == 200
    puppet.open("first")
    for _ in range(15):  # Enough to outlast the grace of the first.
        assert server.get("/abandon?name=later&then=listen").status == 500
    assert int(server.get("/pid").body) == pid
