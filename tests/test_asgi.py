"""What an ASGI app can count on, as it can under uvicorn."""

import re
import signal
import textwrap

import pytest
from harness import PATIENCE_S, head, read_reply

ANSWER = """
import asyncio, json

async def answer(send, value):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(value).encode()})
"""


def write_app(project, code):
    project.write("main.py", ANSWER + textwrap.dedent(code))


def serve(project, code, *flags):
    write_app(project, code)
    return project.serve("main:app", *flags)


def test_each_replica_has_its_own_lifespan(puppet):
    server = puppet.serve("--replicas", "2")
    replicas = sorted(server.replica_pids())
    assert (sorted(puppet.pids("startup")), puppet.pids("shutdown")) == (replicas, [])
    assert server.stop() == 0
    assert sorted(puppet.pids("shutdown")) == replicas


STARLETTE = """
    from contextlib import asynccontextmanager
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    @asynccontextmanager
    async def lifespan(app):
        {startup}
        yield {{"model": "loaded"}}
        {shutdown}

    async def home(request):
        seen, request.state.model = request.state.model, "replaced"
        return JSONResponse([seen, str(request.url_for("home"))])

    app = Starlette(routes=[Route("/", home)], lifespan=lifespan)
"""


def test_each_request_gets_a_copy_of_the_state_and_knows_its_prefix(project):
    server = serve(project, STARLETTE.format(startup="", shutdown=""), "--route-prefix", "/api")
    for _ in range(2):
        assert server.get("/api/").json() == ["loaded", f"http://127.0.0.1:{server.port}/api/"]


def test_a_startup_that_raises_stops_the_server_with_its_traceback(project):
    write_app(project, STARLETTE.format(startup="1 / 0", shutdown=""))
    log = project.refuse("main:app", "--replicas", "2")
    assert log.count("hotdesk: error:") == log.count("ZeroDivisionError") == 1
    assert "main.py" in log


def test_a_startup_that_says_it_failed_stops_the_server(puppet):
    puppet.open("fail-startup")
    server = puppet.start()
    assert server.process.wait(PATIENCE_S) == 1
    server.wait_for_text("failed to start: the app's startup failed: the weights are missing")


def test_a_startup_that_crashes_its_process_stops_the_server(project):
    write_app(project, STARLETTE.format(startup="import os; os._exit(7)", shutdown=""))
    assert "failed to start: its process exited with status 7" in project.refuse("main:app")


BARE_LIFESPAN = """
    async def app(scope, receive, send):
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        1 / 0
"""


@pytest.mark.parametrize(
    "code", [STARLETTE.format(startup="", shutdown="1 / 0"), BARE_LIFESPAN], ids=["told", "raised"]
)
def test_a_shutdown_that_fails_is_logged(project, code):
    server = serve(project, code)
    assert server.stop() == 0
    server.wait_for_text("failed as it shut down")
    server.wait_for_text("ZeroDivisionError")


def test_a_shutdown_that_hangs_is_killed(project):
    code = STARLETTE.format(startup="", shutdown="await asyncio.Future()")
    server = serve(project, code, "--drain-timeout", "0")
    assert server.stop() == 0
    server.wait_for_text("did not finish in time")


SHAPES = {
    "refuses the lifespan": """
        async def app(scope, receive, send):
            assert scope["type"] == "http"
            await answer(send, "served")
    """,
    "takes the lifespan for a request": """
        async def app(scope, receive, send):
            await answer(send, "served")
    """,
    "factory": """
        def app():
            return lambda scope, receive, send: answer(send, "served")
    """,
    "object that takes anything": """
        class App:
            async def __call__(self, *arguments):
                await answer(arguments[2], "served")
        app = App()
    """,
    "version 2": """
        class app:
            def __init__(self, scope): ...
            async def __call__(self, receive, send):
                await answer(send, "served")
    """,
    "unusual types": """
        from collections import UserDict
        from http import HTTPStatus
        async def app(scope, receive, send):
            headers = iter([[bytearray(b"a"), b"b"]])
            await send(UserDict(type="http.response.start", status=HTTPStatus.OK, headers=headers))
            await send({"type": "http.response.body", "body": memoryview(b'"served"')})
    """,
    "receives and sends in tasks": """
        async def app(scope, receive, send):
            await asyncio.wait_for(receive(), 60)
            await asyncio.create_task(send({"type": "http.response.start", "status": 200}))
            await asyncio.gather(send({"type": "http.response.body", "body": b'"served"'}))
    """,
}


@pytest.mark.parametrize("code", SHAPES.values(), ids=SHAPES)
def test_an_app_of_any_shape_is_served(project, code):
    server = serve(project, code)
    assert server.get().json() == "served"
    assert server.stop() == 0
    assert "error" not in server.log()


def test_an_app_that_takes_the_lifespan_for_a_request_gets_no_further_than_its_head(project):
    code = """
        async def app(scope, receive, send):
            await send({"type": "http.response.start", "status": 200})
            print("streaming for", scope["type"])
            await send({"type": "http.response.body"})
    """
    server = serve(project, code)
    assert server.get().status == 200
    assert re.findall("streaming for (.*)", server.log()) == ["http"]


def test_a_factory_runs_in_each_replica(project):
    code = """
        import os
        def app():
            made_in = os.getpid()
            return lambda scope, receive, send: answer(send, made_in)
    """
    server = serve(project, code)
    assert [server.get().json()] == server.replica_pids()


def test_context_variables_do_not_leak_from_one_request_to_the_next(project):
    code = """
        import contextvars, os, time
        user = contextvars.ContextVar("user")
        user.set("from the import")

        async def app(scope, receive, send):
            found = user.get()
            user.set(scope["path"])
            while not os.path.exists("gate"):
                time.sleep(0.005)
            await answer(send, found)
    """
    server = serve(project, code)
    replies = [server.later("GET", f"/{number}") for number in range(5)]
    server.wait_for_counts(waiting=4)  # So that each is claimed as the one before it ends.
    project.write("gate", "")
    assert [reply.result().json() for reply in replies] == ["from the import"] * 5


def test_receive_waits_for_the_end_and_may_be_polled(project):
    code = """
        from starlette.requests import Request

        async def app(scope, receive, send):
            request = Request(scope, receive)
            await request.body()
            polls = [await request.is_disconnected() for _ in range(3)]
            listener = asyncio.create_task(receive())
            await asyncio.sleep(0)
            await answer(send, [*polls, listener.done()])
            print("then heard", (await listener)["type"])
    """
    server = serve(project, code)
    assert server.get().json() == [False] * 4
    server.wait_for_log("then heard http.disconnect")


def test_a_background_task_behind_middleware_outlasts_its_client(project):
    code = """
        import os
        from starlette.background import BackgroundTask
        from starlette.middleware.base import BaseHTTPMiddleware
        from starlette.responses import Response

        async def later():
            while not os.path.exists("gate"):
                await asyncio.sleep(0.005)
            print("done in the background")

        inner = Response("text", background=BackgroundTask(later))
        outer = BaseHTTPMiddleware(inner, dispatch=lambda request, call: call(request))

        async def app(scope, receive, send):
            assert scope["type"] == "http"
            await outer(scope, receive, send)
    """
    server = serve(project, code)
    assert server.get().text == "text"
    server.wait_for_counts(running=0)
    project.write("gate", "")
    server.wait_for_log("done in the background")


def test_an_app_may_start_and_end_processes_of_its_own(project):
    code = """
        import multiprocessing, time

        async def app(scope, receive, send):
            assert scope["type"] == "http"
            program = await asyncio.create_subprocess_exec("sleep", "300")
            program.terminate()
            forking = multiprocessing.get_context("fork")
            is_up = forking.Event()
            copy = forking.Process(target=lambda: (is_up.set(), time.sleep(300)))
            copy.start()
            is_up.wait()
            copy.terminate()
            copy.join()
            await answer(send, [await program.wait(), copy.exitcode])
    """
    assert serve(project, code).get().json() == [-signal.SIGTERM] * 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_the_app_leaves_open_does_not_hold_up_the_stop(project, method):
    code = f"""
        import concurrent.futures, multiprocessing

        pool = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context({method!r}))

        async def app(scope, receive, send):
            assert scope["type"] == "http"
            await answer(send, await asyncio.wrap_future(pool.submit(abs, -1)))
    """
    server = serve(project, code)
    assert server.get().json() == 1
    assert server.stop() == 0
    assert "did not finish in time" not in server.log()
    assert "Traceback" not in server.log()


def test_a_user_s_module_does_not_stand_in_for_one_that_hotdesk_needs(project):
    for name in "queue", "json", "signal":
        project.write(f"{name}.py", "raise SystemExit('the wrong module')")
    assert serve(project, SHAPES["factory"]).get().json() == "served"


@pytest.mark.parametrize(
    ("allowed", "client", "scheme"),
    [
        (None, "10.0.0.2", "https"),
        ("127.0.0.1, 10.0.0.0/8", "192.0.2.1", "https"),
        ("*", "198.51.100.1", "https"),
        ("10.0.0.0/8", "127.0.0.1", "http"),
    ],
)
def test_forwarded_headers_are_believed_only_from_trusted_proxies(puppet, allowed, client, scheme):
    server = puppet.serve(env={"FORWARDED_ALLOW_IPS": allowed} if allowed else {})
    hops = "X-Forwarded-For: 198.51.100.1, 192.0.2.1", "X-Forwarded-For: 10.0.0.2"
    with server.connect(head("/", *hops, "X-Forwarded-Proto: https") + head("/")) as connection:
        forwarded, direct = read_reply(connection).json(), read_reply(connection).json()
    assert (forwarded["client"][0], forwarded["scheme"]) == (client, scheme)
    assert (direct["client"][0], direct["scheme"]) == ("127.0.0.1", "http")


def test_a_bad_list_of_proxies_is_refused_by_name(project):
    write_app(project, SHAPES["factory"])
    assert "FORWARDED_ALLOW_IPS: 'x'" in project.refuse(
        "main:app", env={"FORWARDED_ALLOW_IPS": "x"}
    )


def test_what_an_app_logs_through_uvicorn_s_loggers_is_shown(project):
    code = """
        import logging

        logging.basicConfig()
        logging.getLogger("uvicorn.access").handlers[0].setLevel("INFO")
        logging.getLogger("uvicorn.error").info("loading the model")
    """
    server = serve(project, textwrap.dedent(code) + textwrap.dedent(SHAPES["factory"]))
    assert server.log().count("loading the model") == 1


def test_a_module_that_parses_arguments_gets_its_defaults(project):
    code = """
        import argparse

        parser = argparse.ArgumentParser()
        parser.add_argument("model", nargs="?", default="small")
        model = parser.parse_args().model

        async def app(scope, receive, send):
            await answer(send, model)
    """
    assert serve(project, code).get().json() == "small"


def test_a_task_that_the_import_starts_runs_in_the_replica(project):
    code = """
        loading = asyncio.create_task(asyncio.sleep(0, "loaded"))

        async def app(scope, receive, send):
            await answer(send, await loading)
    """
    assert serve(project, code, "--replicas", "2").get().json() == "loaded"


def test_a_startup_that_raises_without_saying_that_it_failed_gets_a_warning(project):
    code = """
        async def app(scope, receive, send):
            if scope["type"] == "lifespan":
                await receive()
                open("absent.bin")
            await answer(send, "served")
    """
    server = serve(project, code)
    assert server.get().json() == "served"
    assert re.search("(?s)without the app's lifespan.*absent.bin", server.log())


def test_a_failed_request_ends_when_its_traceback_cannot_be_written(project):
    write_app(project, "async def app(scope, receive, send): raise ValueError")
    with open("/dev/full", "wb") as full:
        server = project.serve("main:app", "--max-ongoing-requests", "1", stderr=full)
    assert [server.get().status for _ in range(2)] == [500, 500]


def test_an_app_that_imports_nest_asyncio_gets_a_loop_that_it_can_patch(project):
    project.write("nest_asyncio.py", "")
    code = """
        import nest_asyncio

        async def app(scope, receive, send):
            await answer(send, isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop))
    """
    server = serve(project, code)
    assert server.get().json() is True
    assert server.stop() == 0
