"""Handles between Serve deployments. Each scenario runs in the ingress of `handles_app`."""

import contextlib
import json
import re
import signal
import textwrap
from pathlib import Path

import pytest
from harness import ROOT, Project, begin_reply, head, read_reply, wait_for
from simgpu import SimulatedGpus

pytestmark = pytest.mark.xdist_group("handles")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("handles")) as project:
        project.write("main.py", (ROOT / "tests/apps/handles_app.py").read_text())
        apps = [
            {"name": "graph", "import_path": "main:app"},
            {"name": "other/é", "route_prefix": None, "import_path": "main:other"},
        ]
        apps[0]["deployments"] = [{"name": "Worker_1", "max_ongoing_requests": 150}]
        project.write("serve.json", json.dumps({"applications": apps}))
        yield project.serve("serve.json")


def program(body):
    return "async def scenario():\n" + textwrap.indent(textwrap.dedent(body), " ")


def run(server, body, headers=None):
    return server.post("/run", program(body).encode(), headers).json()


def shared_bytes(pid):
    total = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            total += link.stat().st_size if "hotdesk-call" in link.readlink().name else 0
    return total


def deployments(server):
    return {each["name"]: each for each in server.status()["apps"][0]["deployments"]}


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("self.at_start", 42),
        ("[await each._who.remote() for each in (one, again, ten)]", ["Worker"] * 2 + ["Worker_1"]),
        ("await one.options(method_name='_who').remote()", "Worker"),
        ("await double.remote(4)", 8),
        ("await ten.remote(one.remote(1), times=one.remote(1))", 22),
        ("await one.remote(ray.put(1))", 2),
        ("await one.run.remote(lambda _, refs: ray.get(refs), [ray.put(3)])", [3]),
        ("await double.remote(await one.remote(1)._to_object_ref())", 4),
        ("await asyncio.gather(*[one.remote(1)] * 2, ten.remote(1))", [2, 2, 11]),
        ("await one.run.remote(lambda _, h: asyncio.wait_for(h.remote(2), 30), double)", 4),
        ("await serve.get_app_handle('other/é').remote(1)", 101),
        ("await serve.get_deployment_handle('Worker', 'other/é').remote(1)", 101),
        ("await serve.get_deployment_handle('Front').hello.remote('me')", ["me", 42]),
        ("[n async for n in one.options(stream=True).count.remote(3)]", [0, 1, 2]),
        ("await asyncio.to_thread(list, one.count.options(stream=True).remote(2))", [0, 1]),
        ("await asyncio.to_thread(lambda: asyncio.run(asyncio.wait_for(one.remote(1), 30)))", 2),
        ("await asyncio.gather(*[threaded.remote() for _ in range(3)])", [2, 2, 2]),
        ("[n async for n in threaded.options(stream=True).count.remote()]", [0, 1]),
        ("await self.fetch()", 5),
        ("await two_awaits.remote()", [2, 3]),
        ("await annotated.remote()", ["ObjectRef", 2]),
    ],
)
def test_a_call_gives_its_value(server, expression, value):
    assert run(server, f"return {expression}") == value


def test_each_get_of_a_reference_or_a_response_is_a_new_copy(server):
    scenario = """
        value = {"words": ["put"], "array": numpy.zeros(2)}
        reference, response = ray.put(value), one.run.remote(lambda _: {"words": ["returned"]})
        value["words"].append("later")
        value["array"] += 1
        for each in await reference, ray.get(reference), await response:
            each["words"].append("another client's")
        array = (await reference)["array"]
        nested = await one.run.remote(lambda _, refs: ray.get(refs[0])["words"], [reference])
        passed = await one.run.remote(lambda _, found: found["words"], response)
        return [nested, passed, array.tolist(), array.flags.writeable]
    """
    assert run(server, scenario) == [["put"], ["returned"], [0, 0], False]


def test_a_route_on_a_thread_may_block_for_a_result(server):
    assert server.get("/blocking").json() == 2


def test_a_graph_lists_callers_before_callees_and_a_shared_callee_once(server):
    names = list(deployments(server))
    assert (names[0], names[-1], len(names)) == ("Front", "Worker", 8)


@pytest.mark.parametrize(
    ("call", "kinds", "said"),
    [
        ("one.fail.remote('picky')", "RayTaskError Picky", "in fail\n    raise ERRORS[kind]()"),
        ("one.fail.remote('locked')", "RayTaskError Locked", "Locked: 'locked'"),
        ("ten.remote(one.fail.remote('picky'))", "RayTaskError Picky", "code 7"),
        (
            "ten.run.remote(lambda w: asyncio.wait_for(w.inner.fail.remote('picky'), 30))",
            "Picky",
            "7",
        ),
        ("one.nothing.remote()", "RayServeException", "'nothing' that does not exist"),
        ("one.count.remote(1)", "TypeError", "returned a generator"),
        ("anext(one.options(stream=True).remote(1))", "TypeError", "not return a generator"),
        ("anext(one.options(stream=True).count.remote(0, 'picky'))", "RayTaskError Picky", "7"),
        ("one.options(stream=True).count.remote(1)", "TypeError", "Use `async for`"),
        ("one.remote([one.remote(1)])", "RayServeException", "not inside a list"),
        ("one.remote(one.options(stream=True).count.remote(1))", "RayServeException", "Iterate"),
        ("one.options(method_name='a' + chr(13)).remote()", "RayServeException", r"'a\r' that"),
        ("one.remote(request)", "TypeError", "await request.json()"),
        ("one.remote(threading.Lock())", "TypeError", "pickle"),
        ("one.run.remote(lambda _: threading.Lock())", "RayTaskError TypeError", "pickle"),
        ("one.run.remote(lambda _: double.remote(1).result())", "RuntimeError", "await response"),
        ("asyncio.to_thread(ray.get, one.remote(1))", "ValueError", "Await a response"),
        ("asyncio.to_thread(serve.get_app_handle, 'x')", "RayServeException", "no app 'x'"),
        ("asyncio.to_thread(serve.get_deployment_handle, 'x')", "KeyError", "no deployment 'x'"),
        ("asyncio.to_thread(one.options, steam=True)", "TypeError", "no option 'steam'"),
    ],
)
def test_a_call_fails_with_the_right_class(server, call, kinds, said):
    scenario = f"""
        error = await raised({call})
        return [[kind.__name__ for kind in type(error).__mro__], str(error)]
    """
    names, text = run(server, scenario)
    assert set(kinds.split()) <= set(names)
    assert said in text


def test_an_error_keeps_its_attributes(server):
    scenario = """
        picky, file = [await raised(one.fail.remote(kind)) for kind in ("picky", "file")]
        return [picky.code, picky.cause.code, file.errno, file.filename]
    """
    assert run(server, scenario) == [7, 7, 2, "weights.bin"]
    reply = server.post("/run", program("await one.fail.remote('http')").encode())
    assert (reply.status, reply.json()) == (418, {"detail": "teapot"})


def test_a_full_queue_refuses_the_call_and_then_the_client(server):
    scenario = """
        held = [narrow.remote(60), narrow.remote(60)]
        try:
            await narrow.remote(0)
        except serve.exceptions.BackPressureError:
            await narrow.remote(0)
        finally:
            for each in held:
                each.cancel()
    """
    reply = server.post("/run", program(scenario).encode())
    assert reply.status == 503
    assert reply.text.startswith("Request dropped due to backpressure (num_queued_requests=1")


def test_a_callee_that_dies_fails_its_call_and_is_replaced(server):
    wait_for(lambda: not deployments(server)["Narrow"]["running"])
    scenario = """
        error = await raised(narrow.die.remote())
        return [isinstance(error, ray.exceptions.ActorDiedError), await narrow.remote(0)]
    """
    assert run(server, scenario) == [True, None]


def test_a_call_outlasts_a_timeout_and_ends_when_it_is_cancelled(server):
    scenario = """
        response = ten.hang.remote("a")
        await until(one, "a began")
        errors = [
            await raised(asyncio.to_thread(response.result, timeout_s=0.01)),
            await raised(asyncio.wait_for(response, 0.01)),
        ]
        had_ended = await ten.has.remote("a ended")
        response.cancel()
        errors.append(await raised(response))
        kinds = TimeoutError, asyncio.TimeoutError, serve.exceptions.RequestCancelledError
        return [had_ended, *map(isinstance, errors, kinds), await until(one, "a ended")]
    """
    assert run(server, scenario) == [False, True, True, True, True]


def test_a_client_that_leaves_cancels_even_calls_that_no_one_awaits(server):
    body = program("ten.hang.remote('b'); await asyncio.Event().wait()").encode()
    with server.connect(head("/run", f"Content-Length: {len(body)}", method="POST") + body):
        assert run(server, "return await until(one, 'b began')")
    assert run(server, "return await until(one, 'b ended')")


def test_a_client_that_leaves_while_a_call_is_awaited_is_not_logged_as_an_error(server):
    body = program("await ten.hang.remote('d')").encode()
    headers = f"Content-Length: {len(body)}", "X-Request-ID: impatient"
    with server.connect(head("/run", *headers, method="POST") + body):
        assert run(server, "return await until(one, 'd began')")
    assert run(server, "return await until(one, 'd ended')")
    assert "request impatient failed" not in server.log()


def test_a_call_goes_on_after_its_request_has_been_answered(server):
    scenario = "one.run.remote(lambda w, _: w.events.append('late'), narrow.remote(0.2))"
    assert run(server, scenario) is None
    assert run(server, "return await until(one, 'late')")


def test_ray_wait_tells_the_ready_from_the_rest(server):
    scenario = """
        slow, fast = [await each._to_object_ref() for each in (one.hang.remote(""), one.remote(1))]
        ready, rest = ray.wait([slow, fast])
        none, _ = ray.wait([slow], timeout=0.01)
        ray.cancel(slow)
        return [ray.get(ready), rest == [slow], none]
    """
    assert run(server, scenario) == [[2], True, []]


@pytest.mark.plain
def test_more_calls_than_lines_and_a_long_chain_all_end(server):
    scenario = """
        import functools
        chain = functools.reduce(lambda last, _: one.remote(last), range(1100), 0)
        return [sum(await asyncio.gather(*[double.remote(1) for _ in range(2200)])), await chain]
    """
    assert run(server, scenario) == [4400, 1100]


@pytest.mark.parametrize("items", [10, 1 << 21])
def test_arrays_arrive_read_only_and_large_ones_mapped(server, items):
    scenario = f"""
        def look(array):
            start = array.__array_interface__["data"][0]
            for line in open("/proc/self/maps"):
                low, high = (int(each, 16) for each in line.split()[0].split("-"))
                if low <= start < high:
                    return [array.flags.writeable, "memfd:hotdesk-call" in line]

        sent = numpy.arange({items}, dtype="float64")
        there, back, strided = await one.run.remote(
            lambda _, array, strided: (look(array), array + 1, strided), sent, sent[::2]
        )
        return [there, look(back), bool((back == sent + 1).all() and (strided == sent[::2]).all())]
    """
    assert run(server, scenario) == [[False, items > 10]] * 2 + [True]


def test_an_array_that_is_kept_is_never_written_over(server):
    scenario = """
        def keep(worker, array):
            worker.kept = [*getattr(worker, "kept", []), array] if array[0] % 2 else worker.kept
            return array * 10

        kept = []
        for n in range(1, 9):
            back = await ten.run.remote(keep, numpy.full((1 << 16) + 1000 * (n % 3), n))
            kept += [back] * (n % 3 == 0)
        there = await ten.run.remote(lambda w: [int(each.mean()) for each in vars(w).pop("kept")])
        return [there, [int(each.mean()) for each in kept]]
    """
    assert run(server, scenario) == [[1, 3, 5, 7], [30, 60]]


def test_a_large_array_holds_no_descriptor_and_survives_a_write_such_as_torch_makes(server):
    scenario = """
        import ctypes

        def keep(worker, array):
            ctypes.memset(array.ctypes.data, 1, 1)
            worker.arrays = [*getattr(worker, "arrays", []), array]
            return len(os.listdir("/proc/self/fd"))

        counts = [await ten.run.remote(keep, numpy.zeros(1 << 17, "uint8")) for _ in range(20)]
        sums = await ten.run.remote(lambda w: {int(each.sum()) for each in vars(w).pop("arrays")})
        return [counts[-1] - counts[0] < 10, list(sums)]
    """
    assert run(server, scenario) == [True, [1]]


def test_a_timeout_of_the_callees_own_keeps_its_class_through_a_chain(server):
    scenario = """
        class Late(TimeoutError):
            pass

        def be_late(worker):
            raise Late

        try:
            await asyncio.to_thread(double.remote(one.run.remote(be_late)).result)
        except Late:
            return True
    """
    assert run(server, scenario) is True


def test_shared_memory_goes_with_its_last_user(server):
    scenario = """
        kept = await double.remote(numpy.ones(1 << 18))
        cancelled = one.hang.remote(bytes(1 << 20))
        await double.remote(numpy.zeros(1 << 18))
        cancelled.cancel()
        return kept.sum()
    """
    assert run(server, scenario) == 1 << 19
    run(server, "import gc; gc.collect()")
    for name in "Front", "double":
        pid = deployments(server)[name]["replicas"][0]["pid"]
        wait_for(lambda pid=pid: "hotdesk-call" not in Path(f"/proc/{pid}/maps").read_text())
        wait_for(lambda pid=pid: not shared_bytes(pid))


def test_a_stream_waits_for_its_reader_and_ends_when_that_leaves(server):
    scenario = """
        stream = one.options(stream=True).flood.remote("c")
        firsts = [int((await anext(stream))[0]) for _ in range(40)]
        made = -1
        while made != (made := await one.run.remote(lambda worker: worker.made)):
            await asyncio.sleep(0.05)
        del stream
        return [firsts == list(range(1, 41)), made < 60, await until(one, "c ended")]
    """
    assert run(server, scenario) == [True, True, True]


def test_128_streams_through_two_deployments_come_in_order_and_unbuffered(server):
    connections = [server.connect(head("/paced?limit=10")) for _ in range(128)]
    replies = [begin_reply(connection) for connection in connections]
    for reply in replies:
        assert [int(reply.readline()) for _ in range(10)] == list(range(10))
    run(server, "await one.run.remote(lambda worker: worker.events.append('seen'))")
    for reply, connection in zip(replies, connections, strict=True):
        with reply, connection:
            assert reply.read() == b""


def test_each_log_line_has_its_own_requests_id(server):
    replies = [
        server.later("GET", f"/log?number={n}", headers={"X-Request-ID": f"id{n}"})
        for n in range(100)
    ]
    assert {reply.result().status for reply in replies} == {200}
    lines = re.findall(r" id(\d+) -- (parent|child) logs (\d+)", server.log())
    assert sorted(lines) == sorted(
        (str(n), who, str(n)) for n in range(100) for who in ("parent", "child")
    )


def test_the_trace_travels_and_the_model_id_does_not(server):
    scenario = """
        def look(_):
            from hotdesk.worker import requests
            return [requests.current_header(b"traceparent"), serve.get_multiplexed_model_id()]
        return [serve.get_multiplexed_model_id(), await one.run.remote(look)]
    """
    headers = {"traceparent": "00-ab-cd-01", "serve_multiplexed_model_id": "m"}
    assert run(server, scenario, headers) == ["m", ["00-ab-cd-01", ""]]


def test_the_public_port_takes_no_call(server):
    with server.connect(head("/graph/Worker/__call__", method="CALL")) as connection:
        assert read_reply(connection).status in (400, 501)
    assert server.post("/graph/Worker/__call__").status == 404


LAST_WORDS = """
    import asyncio, pathlib
    from ray import serve

    @serve.deployment
    def say(words):
        print("heard", words)
        return words

    @serve.deployment
    class Front:
        def __init__(self, declared):
            self.declared = declared

        async def __call__(self, request):
            while not pathlib.Path("go").exists():
                await asyncio.sleep(0.01)
            return await serve.get_app_handle("other").remote(self.declared.remote("late"))

        async def __del__(self):
            await self.declared.remote("goodbye")

    app, other = Front.bind(say.bind()), say.bind()
"""


def write_apps(project, source):
    project.write("main.py", source)
    apps = [
        {"name": "app", "import_path": "main:app"},
        {"name": "other", "route_prefix": "/other", "import_path": "main:other"},
    ]
    return project.write("serve.json", json.dumps({"applications": apps})).name


def test_callees_answer_while_the_server_stops(project):
    server = project.serve(write_apps(project, LAST_WORDS))
    reply = server.later("GET", "/")
    server.wait_for_counts(running=1)
    server.process.send_signal(signal.SIGTERM)
    server.wait_for_log("stopping once")
    project.write("go", "")
    assert reply.result().text == "late"
    assert server.process.wait(60) == 0
    server.wait_for_text("heard goodbye")


CIRCLE = """
    from ray import serve

    @serve.deployment(ray_actor_options={"num_gpus": 1}, autoscaling_config={"min_replicas": 0})
    async def whole(request):
        try:
            return await serve.get_app_handle("other").remote(None)
        except serve.exceptions.DeploymentUnavailableError as error:
            return str(error)

    app, other = whole.bind(), whole.bind()
"""


@pytest.mark.plain
def test_a_call_that_needs_its_callers_seat_fails_with_the_reason(project):
    gpus = SimulatedGpus([4096])
    server = project.serve(write_apps(project, CIRCLE), env=gpus.env)
    assert "app/whole" in (said := server.get().text)
    assert "waiting for calls to be answered" in said


SLOTS = """
    import asyncio, pathlib
    from ray import serve

    @serve.deployment(max_ongoing_requests=1)
    class Door:
        def __init__(self, back):
            self.back = back

        async def __call__(self, request):
            return await self.back.remote()

        def knock(self):
            return "answered"

    @serve.deployment
    async def back():
        return await serve.get_app_handle("app").knock.remote()

    @serve.deployment(max_ongoing_requests=1)
    async def patient(request=None):
        if request:
            while not pathlib.Path("go").exists():
                serve.get_app_handle("other").remote()
                await asyncio.sleep(0.1)
        else:
            print("the call that no one awaited has run")

    app, other = Door.bind(back.bind()), patient.bind()
"""


def test_a_circle_of_slots_fails_with_the_reason_unless_the_call_is_not_awaited(project):
    server = project.serve(write_apps(project, SLOTS))
    reply = server.get()
    assert reply.status == 503
    assert "app/Door cannot take this call: all of its slots are held" in reply.text

    unawaited = server.later("GET", "/other")
    wait_for(lambda: server.status()["apps"][1]["deployments"][0]["waiting"])
    assert server.get().status == 503  # Though the youngest call is one that nobody awaits.
    project.write("go", "")
    assert unawaited.result().status == 200
    server.wait_for_log("the call that no one awaited has run")
