"""What hotdesk does for BentoML services beyond answering as BentoML does, which test_differential
covers."""

import json
import os
import signal

import bentomls
import pytest
from harness import Project, request, wait_for
from simgpu import TOY_GPU, SimulatedGpus

pytestmark = pytest.mark.plain  # BentoML's import is slow under the sanitizers.

GATES = """
import os, pathlib, time

def wait_at(gate):
    if gate:
        pathlib.Path(f"at-{gate}").write_text(str(os.getpid()))
        while not os.path.exists(gate):
            time.sleep(0.005)
    return os.getpid()
"""


def pid_at(project, gate):
    path = project.path / f"at-{gate}"
    return int(wait_for(lambda: path.exists() and path.read_text()))


def deployments(server, app=0):
    return {each["name"]: each for each in server.status()["apps"][app]["deployments"]}


# ---- The runners API ----

RUNNERS = """
import bentoml, gates, numpy, toy_gpu
from bentoml.io import Text

class Whisper(bentoml.Runnable):
    SUPPORTED_RESOURCES = ("nvidia.com/gpu", "cpu")
    SUPPORTS_CPU_MULTI_THREADING = True

    def __init__(self):
        toy_gpu.load_weights(100)

    @bentoml.Runnable.method
    def transcribe(self, gate):
        return gates.wait_at(gate)

    @bentoml.Runnable.method
    def louder(self, clip):
        clip["samples"] *= 2
        return clip

runner = bentoml.Runner(Whisper, name="whisper")
svc = bentoml.Service("transcriber", runners=[runner])

@svc.api(input=Text(), output=Text())
async def transcribe(gate):
    return str(await runner.transcribe.async_run(gate))

@svc.api(input=Text(), output=Text())
def louder(_):
    samples = runner.louder.run({"samples": numpy.ones(2)})["samples"]
    samples += 1
    return str(samples)
"""

PASTED_FROM_A_CHAT = """
api_server:
  workers: 3
  traffic:
    timeout: 90
    max_concurrency:
  # max_runner_connections: 1
runners:
  resources:
    <http://nvidia.com/gpu|nvidia.com/gpu>: 1
  workers_per_resource: 3
  traffic:
    timeout: 60
    max_concurrency:
"""


def test_three_runner_workers_on_one_gpu_have_one_queue(project):
    project.write("service.py", RUNNERS)
    project.write("configuration.yml", PASTED_FROM_A_CHAT)
    project.write("gates.py", GATES)
    project.write("toy_gpu.py", TOY_GPU)
    gpus = SimulatedGpus([4096])
    server = project.serve("configuration.yml", env=bentomls.env(project, is_old=True, **gpus.env))
    server.wait_for_text("configuration.yml:9: taking '<http://nvidia")
    server.wait_for_text("Write `nvidia.com/gpu:` here")
    wait_for(lambda: len(gpus.processes()) == 3)
    assert len(deployments(server)["api_server"]["replicas"]) == 3

    assert server.post("/louder").text == "[3. 3.]"  # Both ends write to the array they got.

    held = {gate: server.later("POST", "/transcribe", gate.encode()) for gate in "ab"}
    (free,) = gpus.processes().keys() - {pid_at(project, gate) for gate in held}
    assert {server.post("/transcribe").text for _ in range(12)} == {str(free)}

    # With all three busy, a call goes to whichever is free first.
    held["c"] = server.later("POST", "/transcribe", b"c")
    pid_at(project, "c")
    late = server.later("POST", "/transcribe", b"")
    wait_for(lambda: deployments(server)["whisper"]["waiting"] == 1)
    project.write("b", "")
    assert late.result().text == held["b"].result().text

    # A call whose worker dies does not run again on another.
    os.kill(pid_at(project, "a"), signal.SIGKILL)
    project.write("a", "")
    assert held["a"].result().status == 500
    project.write("c", "")

    assert server.get("/readyz").text == "\n"
    wait_for(lambda: 'runner_name="whisper"' in server.get("/metrics").text)


# ---- The class API ----

CLASSES = """
import asyncio, bentoml, fastapi, gates, gc, numpy, os, pandas, pathlib, prometheus_client

seen = prometheus_client.Counter("seen", "Requests", ["gate"])
busy = prometheus_client.Gauge("busy", "Now", multiprocess_mode="livesum")
sizes = prometheus_client.Histogram("sizes", "Sizes", buckets=[1, 5])
api = fastapi.FastAPI()
index_at_import = bentoml.server_context.worker_index

@api.websocket("/socket")
async def socket(websocket: fastapi.WebSocket):
    await websocket.accept()
    await websocket.close()

@bentoml.service
class Model:
    @bentoml.api(batchable=True, max_batch_size=4)
    def rows(self, rows: list[str]) -> list[list[str]]:
        if "bad" in rows:
            open("failed", "a").write("".join(rows))
            raise bentoml.exceptions.BadInput("a bad row")
        gates.wait_at("hold" * ("hold" in rows))
        return [rows for row in rows if row != "lost"]

    @bentoml.api(batchable=True, max_latency_ms=0)
    def hasty(self, rows: list[str]) -> list[str]:
        gates.wait_at("hold" * ("hold" in rows))
        return rows

    @bentoml.api(batchable=True)
    def frame(self, rows: pandas.DataFrame) -> pandas.DataFrame:
        gates.wait_at("hold" * ("hold" in rows))
        return rows.astype(str)

    buffer = numpy.zeros(2)

    @bentoml.api(batchable=True, max_batch_size=2)
    def refill(self, rows: numpy.ndarray) -> numpy.ndarray:
        self.buffer[:] = rows
        return self.buffer

    @bentoml.api
    async def steps(self, gate: str) -> None:
        await asyncio.to_thread(gates.wait_at, gate)
        while not os.path.exists("after-endless"):
            gc.collect()  # Starlette leaves closing a generator to the collector.
            await asyncio.sleep(0.05)
        open(f"after-{gate}", "w")

    @bentoml.api
    async def endless(self):
        try:
            while True:
                yield "more"
        finally:
            open("after-endless", "w")

    @bentoml.api
    def untyped(self, text):
        return text + os.environ["HOOKED"]

@bentoml.service(workers=2)
@bentoml.asgi_app(api)
class Front:
    model = bentoml.depends(Model)
    weights = bentoml.models.BentoModel("weights")

    def __init__(self):
        open("indexes", "a").write(f"{index_at_import}={bentoml.server_context.worker_index} ")
        self.first = self.model.untyped(os.environ["HOOKED"] + ", ")

    @bentoml.on_deployment
    def deploy():
        open("deployed", "a").write("once")
        os.environ["HOOKED"] = "by the hook"

    @bentoml.api
    def work(self, gate: str = "") -> int:
        seen.labels(gate[:1]).inc()
        sizes.observe(2)
        with busy.track_inprogress():
            return gates.wait_at(gate)

    @bentoml.api
    async def rows(self, rows: list[str]) -> list:
        return await self.model.to_async.rows(rows)

    @bentoml.api
    async def hasty(self, rows: list[str]) -> list:
        return await self.model.to_async.hasty(rows)

    @bentoml.api
    async def frame(self, rows: list) -> list:
        frame = pandas.DataFrame({"hold" if "hold" in rows else "n": rows})
        return list((await self.model.to_async.frame(frame)).iloc[:, 0])

    @bentoml.api
    def refill(self, rows: list) -> list:
        return self.model.refill(numpy.array(rows)).tolist()

    @bentoml.api
    async def abandon(self, gate: str) -> str:
        call = asyncio.ensure_future(self.model.steps(gate))
        while not os.path.exists(f"at-{gate}"):
            await asyncio.sleep(0.01)
        call.cancel()
        async for item in (stream := self.model.endless()):
            await stream.aclose()
            return item

    @bentoml.api
    def size(self, file: pathlib.Path, /) -> int:
        return file.stat().st_size

    @bentoml.api
    async def about(self) -> list:
        return [self.first, bentoml.use_arguments().colour]

    @bentoml.api
    def spell(self, word: str):
        yield from word

    @bentoml.task
    def job(self, gate: str = "") -> int:
        open("jobs", "a").write(f"{gate} ")
        return gates.wait_at(gate)
"""


def serve_classes(project, *flags):
    project.write("service.py", CLASSES)
    project.write("gates.py", GATES)
    return project.serve("service:Front", "colour=red", *flags, env=bentomls.env(project))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("bentoml")) as project:
        yield project, serve_classes(project, "--route-prefix", "/v")


@pytest.mark.xdist_group("bentoml")
class TestOnOneServer:
    def test_hooks_arguments_and_calls_from_a_constructor(self, shared):
        project, server = shared
        assert server.post("/v/about").json() == ["by the hook, by the hook", "red"]
        assert (project.path / "deployed").read_text() == "once"
        assert sorted((project.path / "indexes").read_text().split()) == ["1=1", "2=2"]

    def test_probes_and_scrapes_are_not_demand(self, shared):
        _, server = shared
        before = server.deployment()["requests"]
        for route in "healthz", "livez", "readyz", "metrics":
            assert server.get(f"/v/{route}").status == 200
        assert server.deployment()["requests"] == before

    def batches_of(self, shared, *bodies, path="/v/rows"):
        """The replies to requests that all wait while a batch runs."""
        project, server = shared
        for name in "hold", "at-hold":
            (project.path / name).unlink(missing_ok=True)
        first = server.later("POST", path, {"rows": ["hold"]})
        pid_at(project, "hold")
        replies = []
        for rows in bodies:
            replies.append(server.later("POST", path, {"rows": rows}))
            wait_for(lambda: deployments(server)["Model"]["running"] == 1 + len(replies))
        project.write("hold", "")
        assert first.result().status == 200
        return [reply.result() for reply in replies]

    def test_a_batch_is_counted_in_rows(self, shared):
        replies = self.batches_of(shared, ["a"], ["b", "c", "d"], ["e", "f"])
        assert [reply.json() for reply in replies] == [
            [list("abcd")],
            [list("abcd")] * 3,
            [list("ef")] * 2,
        ]

    def test_too_many_rows_are_split(self, shared):
        answer = shared[1].post("/v/rows", {"rows": list("abcdef")}).json()
        assert answer == [list("abcd")] * 4 + [list("ef")] * 2

    def test_a_split_request_gets_each_of_its_rows_or_an_error(self, shared):
        _, server = shared
        assert server.post("/v/refill", {"rows": [1, 2, 3, 4]}).json() == [1, 2, 3, 4]
        assert server.post("/v/rows", {"rows": ["lost", *"bcdef"]}).status == 500

    def test_a_batch_that_fails_runs_once_and_fails_whole(self, shared):
        replies = self.batches_of(shared, ["a"], ["bad"], ["b"])
        assert [reply.status for reply in replies] == [400] * 3
        assert (shared[0].path / "failed").read_text() == "abadb"

    def test_a_short_result_gives_no_one_the_rows_of_another(self, shared):
        replies = self.batches_of(shared, ["lost"], ["b"])
        assert [reply.status for reply in replies] == [500, 500]
        shared[1].wait_for_text("rows gave 1 rows for a batch of 2 rows")

    def test_a_dependency_runs_on_when_its_caller_leaves(self, shared):
        project, server = shared
        assert server.post("/v/abandon", {"gate": "left"}).text == "more"
        project.write("left", "")
        wait_for((project.path / "after-left").exists)

    def test_a_frame_keeps_its_types_whoever_waits_with_it(self, shared):
        replies = self.batches_of(shared, [1], [2.5], path="/v/frame")
        assert [reply.json() for reply in replies] == [["1"], ["2.5"]]

    def test_only_a_call_that_waited_behind_batches_for_max_latency_is_shed(self, shared):
        (late,) = self.batches_of(shared, ["a"], path="/v/hasty")
        assert late.status == 503
        assert shared[1].post("/v/hasty", {"rows": ["a"]}).json() == ["a"]

    def test_a_url_in_place_of_a_file_is_not_fetched(self, shared):
        _, server = shared
        reply = server.post("/v/size", f"http://127.0.0.1:{server.port}/v/livez".encode())
        assert reply.status == 400 and "is not fetched" in reply.text

    def test_a_task_goes_to_a_free_worker_and_any_gives_its_result(self, shared):
        project, server = shared

        def submit(gate):
            return server.post("/v/job/submit", {"gate": gate}).json()["task_id"]

        def result(task):
            path = f"/v/job/get?task_id={task}"
            return wait_for(lambda: (reply := server.get(path)).status == 200 and reply.json())

        slow = submit("t1")
        busy = pid_at(project, "t1")
        assert busy not in {result(submit("")) for _ in range(4)}
        assert server.post("/v/work").json() != busy
        server.wait_for_counts(running=1)
        project.write("t1", "")
        assert result(slow) == busy

    def test_no_result_is_lost_while_clients_ask_for_them(self, shared):
        _, server = shared
        for _ in range(15):
            ids = [server.post("/v/job/submit").json()["task_id"] for _ in range(4)]
            paths = [f"/v/job/get?task_id={each}" for each in ids]
            asked = [server.later("GET", path) for path in paths * 5]
            assert {each.result().status for each in asked} <= {200, 400}
            for path in paths:
                wait_for(lambda: server.get(path).status == 200)  # noqa: B023

    def test_users_metrics_are_merged_across_replicas(self, shared):
        project, server = shared
        held = [server.later("POST", "/v/work", {"gate": gate}) for gate in ("m1", "m2")]
        assert pid_at(project, "m1") != pid_at(project, "m2")
        wanted = {'seen_total{gate="m"} 2', "busy 2", 'sizes_bucket{le="1"} 0'}
        wait_for(lambda: wanted <= set(server.get("/v/metrics").text.splitlines()))
        assert wanted <= set(request(server.admin_port, "GET", "/metrics").text.splitlines())
        assert "hotdesk_" not in server.get("/v/metrics").text
        for gate, reply in zip(("m1", "m2"), held, strict=True):
            project.write(gate, "")
            assert reply.result().status == 200

    @pytest.mark.parametrize("route", ["work", "job/submit"])
    def test_pickles_are_refused(self, shared, route):
        headers = {"Content-Type": "application/vnd.bentoml+pickle; x=1"}
        assert shared[1].post(f"/v/{route}", b"x", headers).status == 415

    def test_a_mounted_app_gets_websockets(self, shared):
        headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
        headers["Sec-WebSocket-Key"] = "AAAAAAAAAAAAAAAAAAAAAA=="
        assert shared[1].get("/v/socket", headers).status == 101


def test_waiting_tasks_outlive_a_crash_an_update_and_a_stop_which_leaves_no_files(project):
    server = serve_classes(project, "--replicas", "1", "--share-weights", "--auto-batch")
    assert server.post("/spell", {"word": "abc"}).text == "abc"
    tasks = [server.post("/job/submit", {"gate": gate}).json()["task_id"] for gate in ("die", "")]
    server.wait_for_counts(waiting=1)
    os.kill(pid_at(project, "die"), signal.SIGKILL)
    for task, status in zip(tasks, ("failed", "completed"), strict=True):
        path = f"/job/status?task_id={task}"
        wait_for(lambda: server.get(path).json()["status"] == status)  # noqa: B023

    tasks = [server.post("/job/submit", {"gate": gate}).json()["task_id"] for gate in ("old", "")]
    pid_at(project, "old")
    project.write("home/models/weights/latest", "v2")
    assert "replaced" in project.hotdesk("deploy", "service:Front", "colour=red").stdout
    project.write("old", "")
    for task in tasks:
        wait_for(lambda: server.get(f"/job/get?task_id={task}").status == 200)  # noqa: B023
    assert (project.path / "deployed").read_text() == "onceonce", "one for each version"

    for gate in "first", "second":
        assert server.post("/job/submit", {"gate": gate}).status == 200
    pid_at(project, "first")
    server.process.send_signal(signal.SIGTERM)
    server.wait_for_log("stopping")
    project.write("second", "")
    project.write("first", "")
    assert server.process.wait(60) == 0
    assert (project.path / "jobs").read_text() == "die  old  first second "
    wait_for(lambda: not list((project.scratch / "run").iterdir()))


# ---- Beside other frameworks ----

TAKING_TURNS = {
    "bento/service.py": """
        import os, bentoml, toy_gpu

        @bentoml.service(resources={"gpu": 1})
        class Model:
            def __init__(self):
                toy_gpu.load_weights(2500)

            @bentoml.api(route="/")
            def pid(self) -> int:
                return os.getpid()
    """,
    "serve_app.py": """
        import os, toy_gpu
        from ray import serve

        @serve.deployment(ray_actor_options={"num_gpus": 1})
        class Model:
            def __init__(self):
                toy_gpu.load_weights(2500)

            def __call__(self, request):
                return os.getpid()

        app = Model.bind()
    """,
    "endpoint/handler.py": """
        import os, toy_gpu

        class EndpointHandler:
            def __init__(self, path):
                toy_gpu.load_weights(2500)

            def __call__(self, data):
                return os.getpid()
    """,
    "hotdesk.yaml": """
        max_wait: 0.2
        apps:
          - {target: bento, route_prefix: /bento, min_replicas: 0}
          - {target: "serve_app:app", route_prefix: /serve, min_replicas: 0}
          - {target: endpoint, route_prefix: /handler, min_replicas: 0, num_gpus: 1}
    """,
    "toy/toy_gpu.py": TOY_GPU,
}


def test_three_frameworks_take_turns_on_one_gpu(project):
    for name, text in TAKING_TURNS.items():
        project.write(name, text)
    gpus = SimulatedGpus([4096])
    env = bentomls.env(project, **gpus.env, PYTHONPATH=str(project.path / "toy"))
    server = project.serve("hotdesk.yaml", env=env)
    for app in ["bento", "serve", "handler"] * 2:
        pid = json.loads(server.post(f"/{app}/", {"inputs": ""}).body)
        assert server.get("/bento/readyz").status == 200
        assert set(gpus.processes()) == {pid}
    assert gpus.counters()["out_of_memory"] == 0


def test_an_async_runners_result_is_made_fit_to_travel(project):
    code = """
        import bentoml

        class Model(bentoml.Runnable):
            SUPPORTED_RESOURCES = ("cpu",)
            SUPPORTS_CPU_MULTI_THREADING = True

            @bentoml.Runnable.method
            async def run(self):
                return (number for number in range(3))

        runner = bentoml.Runner(Model, name="model")
        svc = bentoml.Service("s", runners=[runner])

        @svc.api(input=bentoml.io.Text(), output=bentoml.io.JSON())
        async def count(text):
            return await runner.run.async_run()
    """
    project.write("service.py", code)
    server = project.serve(".", env=bentomls.env(project, is_old=True, BENTOML_API_WORKERS="1"))
    assert server.post("/count").json() == [0, 1, 2]
