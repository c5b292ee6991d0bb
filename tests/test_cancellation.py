"""Requests that end early, because their client leaves or their time runs out."""

import http.client

import pytest
from harness import head, wait_for


def leave_once_started(puppet, server, path):
    with server.connect(head(path)):
        puppet.wait_for("started a")
    server.wait_for_counts(running=0)


def test_a_waiting_request_whose_client_leaves_never_runs(puppet):
    server = puppet.serve("--max-ongoing-requests", "1")
    puppet.hold(server, "a")
    with server.connect(head("/pid?name=left")):
        server.wait_for_counts(waiting=1)
    server.wait_for_counts(waiting=0)
    puppet.open("a")
    assert server.get("/pid?name=next").status == 200
    assert puppet.started() == ["a", "next"]


@pytest.mark.parametrize("how", ["await", "spin", "thread", "block"])
def test_a_running_request_whose_client_leaves_runs_on_in_its_slot(puppet, how):
    server = puppet.serve("--max-ongoing-requests", "1")
    leave_once_started(puppet, server, f"/hold?name=a&how={how}")
    reply = server.later("GET", "/pid")
    server.wait_for_counts(waiting=1)
    assert server.deployment()["replicas"][0]["running"] == 1
    puppet.open("a")
    assert reply.result().status == 200
    assert not puppet.pids("cancelled a")
    assert server.deployment()["errors"] == 0
    assert "error" not in server.log()


@pytest.mark.parametrize("limit", ["--request-timeout", "--hang-timeout"])
def test_a_stream_to_no_one_lets_others_run_and_ends_at_a_timeout(puppet, limit):
    server = puppet.serve(limit, "2")
    with server.connect(head("/babble?name=a")):
        pid = puppet.wait_for("started a")
    assert wait_for(lambda: server.get("/pid").status == 200)
    puppet.wait_for("cancelled a")
    assert server.get("/pid").json() == pid


def test_a_stream_that_is_left_ends_and_runs_its_background_task(project):
    project.write(
        "main.py",
        """
        import asyncio
        from starlette.background import BackgroundTask
        from starlette.responses import StreamingResponse

        async def quiet():
            yield "first"
            await asyncio.Event().wait()

        async def app(scope, receive, send):
            assert scope["type"] == "http"
            tidy = BackgroundTask(print, "tidied up")
            await StreamingResponse(quiet(), background=tidy)(scope, receive, send)
        """,
    )
    server = project.serve("main:app")
    with server.connect(head("/")) as connection:
        assert connection.recv(1)
    server.wait_for_text("tidied up")
    assert "error" not in server.log()


def test_an_app_that_listens_hears_that_its_client_has_left(puppet):
    server = puppet.serve("--max-ongoing-requests", "1")
    leave_once_started(puppet, server, "/listen?name=a")
    puppet.wait_for("heard http.disconnect")
    assert server.get("/pid").status == 200
    assert "error" not in server.log()


def test_a_def_route_keeps_its_slot_until_its_thread_ends(project):
    project.write(
        "main.py",
        """
        import os, time
        from starlette.applications import Starlette
        from starlette.responses import Response
        from starlette.routing import Route

        def block(request):
            with open("calls", "a") as calls:
                calls.write("x")
            while not os.path.exists("gate"):
                time.sleep(0.005)
            return Response()

        app = Starlette(routes=[Route("/", block)])
        """,
    )
    calls = project.write("calls", "")
    server = project.serve("main:app", "--max-ongoing-requests", "1", "--request-timeout", "0.3")
    wait_for(lambda: server.get().status == 408 and calls.read_text())
    assert server.get().status == 408
    assert calls.read_text() == "x"
    project.write("gate", "")
    wait_for(lambda: server.get().status == 200)


def time_out_while_running(puppet, server, path):
    """On a loaded machine a request can time out before it starts; then another is sent."""
    return wait_for(lambda: (reply := server.get(path)) and puppet.started() and reply)


def test_a_running_request_times_out_and_is_cancelled(puppet):
    server = puppet.serve("--request-timeout", "0.3")
    reply = time_out_while_running(puppet, server, "/hold?name=a")
    assert reply.status == 408
    assert reply.text == f"Request {reply.headers['X-Request-ID']} timed out after 0.3s."
    puppet.wait_for("cancelled a")


def test_the_time_of_a_request_that_hangs_counts_as_running(puppet):
    server = puppet.serve("--request-timeout", "0.3")

    def ran_longer_than_it_waited():
        queue_ms, run_ms = server.get("/hold?name=a").timing_ms()
        return run_ms > queue_ms

    wait_for(ran_longer_than_it_waited, 10)


def test_a_waiting_request_times_out_and_never_runs(puppet):
    server = puppet.serve("--request-timeout", "0.3")
    time_out_while_running(puppet, server, "/hold?name=a&how=block")
    assert server.get("/pid?name=late").status == 408
    puppet.open("a")
    wait_for(lambda: server.get("/pid").status == 200)
    assert puppet.started() == ["a"]


def test_a_stream_that_times_out_is_cut_short(puppet):
    server = puppet.serve("--request-timeout", "0.3")
    with pytest.raises(http.client.IncompleteRead):
        wait_for(lambda: server.get("/drip?name=a").status != 408)
    puppet.wait_for("cancelled a")


@pytest.mark.parametrize("how", ["thread", "block"])
def test_an_exception_after_the_timeout_is_still_logged(puppet, how):
    server = puppet.serve("--request-timeout", "0.3", "--max-ongoing-requests", "1")
    reply = time_out_while_running(puppet, server, f"/hold?name=a&how={how}&then=raise")
    assert reply.status == 408
    assert server.get("/pid").status == 408
    puppet.open("a")
    server.wait_for_log(r"(?s)error: request \S+ failed.*ValueError: a went wrong")
    wait_for(lambda: server.get("/pid").status == 200)


def test_polling_for_a_disconnect_leaves_no_futures_behind(project):
    code = """
        import asyncio, gc
        from starlette.requests import Request
        from starlette.responses import JSONResponse

        async def app(scope, receive, send):
            request = Request(scope, receive)
            await request.body()
            for _ in range(200):
                assert not await request.is_disconnected()
            gc.collect()
            futures = sum(type(each) is asyncio.Future for each in gc.get_objects())
            await JSONResponse(futures)(scope, receive, send)
    """
    project.write("main.py", code)
    assert project.serve("main:app").get().json() < 20


def test_an_error_whose_attributes_raise_is_logged_after_its_client_has_left(project):
    code = """
        class ApiError(Exception):
            def __getattr__(self, name):
                return {}[name]

        async def app(scope, receive, send):
            assert scope["type"] == "http"
            print("waiting", flush=True)
            while (await receive())["type"] != "http.disconnect":
                pass
            raise ApiError
    """
    project.write("main.py", code)
    server = project.serve("main:app")
    with server.connect(head("/")):
        server.wait_for_log("waiting")
    server.wait_for_text("ApiError")
    assert server.stop() == 0
    assert " failed: " in server.log() and "KeyError" not in server.log()
