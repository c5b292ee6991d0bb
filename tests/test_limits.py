"""Those of docs/limits.md that their features' own tests do not reach."""

import asyncio
import base64
import contextlib
import io
import json
import logging
import marshal
import os
import resource
import select
import socket
import struct
import subprocess
import threading
import types
import wave
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from harness import PATIENCE_S, Project, head, read_reply, wait_for
from hotdesk.base.errors import UserError
from hotdesk.environments import archives, layers, requirements, sources
from hotdesk.frameworks.huggingface.common import _codec
from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.pipelines import _files, _limits, _serving, task
from hotdesk.frameworks.ray_serve.api import _deployment, _graph, _handles
from hotdesk.frameworks.ray_serve.control import _shipping
from hotdesk.frameworks.ray_serve.replica import _logs
from hotdesk.worker import _control
from models import Machine, model
from simgpu import SimulatedGpus
from starlette.requests import Request
from websockets.sync import client

pytestmark = pytest.mark.xdist_group("limits")

NODES = " ".join(f"--node=127.0.0.1:{port}:2" for port in range(3, 1028))
APP = """
    from hotdesk.worker.replica import _websocket

    _websocket._SENT_BYTES_MAX = 100  # In place of a gibibyte.

    async def app(scope, receive, send):
        if scope["type"] == "http":
            headers = [(b"x", b"x" * int(scope["path"][1:]))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.accept"})
            try:
                await send({"type": "websocket.send", "bytes": bytes(101)})
            except ValueError as error:
                await send({"type": "websocket.send", "text": str(error)})
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("limits")) as project:
        project.write("main.py", APP)
        server = project.serve("main:app")
        server.project = project
        yield server


def order(server, body=None):
    """A connection to the control socket, on which this deploy has been asked for."""
    [path] = (server.project.scratch / "run").glob("*.sock")
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE_S)
    connection.connect(str(path))
    if body:
        data = json.dumps(body).encode()
        connection.sendall(head("/deploy", f"Content-Length: {len(data)}", method="POST") + data)
    return connection


def test_a_replys_headers(server):
    with server.connect(head("/1000000")) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert server.get(f"/{1 << 20}").status == 500
    server.wait_for_log("headers are larger than 1 MiB")


def test_connections_to_the_admin_port(server):
    address = "127.0.0.1", server.admin_port
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(socket.create_connection(address, 9)) for _ in range(65)]
        crowd[63].sendall(b"GET /-/healthz HTTP/1.0\r\n\r\n")
        refusal = read_reply(crowd[64])
        assert (refusal.status, "ulimit" in refusal.text) == (503, False)
        assert read_reply(crowd[63]).status == 200


def test_calls_that_the_server_has_under_way(project):
    project.write("main.py", APP)
    project.serve(
        "main:app", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    )
    [control] = (project.scratch / "run").glob("*.sock")
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(51)]
        for line in crowd:
            line.connect(f"\0hotdesk-calls/{control.name}")
            line.settimeout(PATIENCE_S)
        assert read_reply(crowd[50]).status == 503
        assert select.select(crowd[:50], [], [], 0)[0] == []


def test_folders_that_reload_watches(project):
    for number in range(256):
        project.write(f"part{number:03}/__init__.py", "")
    project.write("main.py", APP + "    [__import__(f'part{n:03}') for n in range(256)]")
    server = project.serve("main:app", "--reload")
    server.wait_for_log("watches 256 folders, and so not .*part255")
    project.write("part254/__init__.py", "edited = True")
    server.wait_for_log("reloading, because .*part254")


def test_gpus(project):
    gpus = SimulatedGpus([4096] * 65)
    machine = Machine(project, {"all": model(500, num_gpus=64)}, env=gpus.env)
    assert sorted(machine.ask("all")["devices"].split(",")) == sorted(map(str, range(64)))
    assert len(machine.server.status()["gpus"]) == 64


def test_models_that_a_replica_holds_beyond_what_the_core_remembers(project):
    project.write(
        "main.py",
        """
        from ray import serve

        @serve.deployment
        class Zoo:
            @serve.multiplexed(max_num_models_per_replica=-1)
            async def model(self, name):
                return name

            async def __call__(self):
                return await self.model(serve.get_multiplexed_model_id())

        app = Zoo.bind()
        """,
    )
    server = project.serve("main:app", "--replicas", "2")
    for name in map(str, range(2 * 256 + 8)):
        assert server.get("/", {"serve_multiplexed_model_id": name}).text == name


class Decoding(task.Task):
    """Each request decodes to `size_bytes`. It takes until it is let go, as does the answer."""

    takes_media = True
    network = mock.Mock()

    def __init__(self, size_bytes):
        self.size_bytes, self.begun, self.decoded = size_bytes, [], []
        self.may_decode, self.may_answer = threading.Event(), threading.Event()

    def models(self):
        return []

    def plan(self, call):
        self.begun.append(call)
        self.may_decode.wait(PATIENCE_S)
        self.decoded.append(call)
        return task.Work(rows=[types.SimpleNamespace(nbytes=self.size_bytes)], parameters={})

    def run(self, rows, parameters):
        self.may_answer.wait(PATIENCE_S)
        return ["done"]


@pytest.mark.parametrize(("size_bytes", "admitted"), [(1, 9), ((512 << 20) + 1, 4)])
def test_requests_whose_media_are_decoded(size_bytes, admitted):
    decoding = Decoding(size_bytes)
    request = Request(
        {"type": "http", "query_string": b"", "headers": [(b"content-type", b"application/json")]}
    )

    async def stops_at(calls, count):
        await asyncio.to_thread(wait_for, lambda: len(calls) >= count)
        for _ in range(20):  # Turns of the loop and of its threads, in which more would show.
            await asyncio.to_thread(int)
        assert len(calls) == count

    async def main(thread):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(16))
        predict = _serving._Predictor(decoding, thread, "model", 1)
        replies = asyncio.gather(*(predict(request, b'{"inputs": 1}') for _ in range(9)))
        try:
            await stops_at(decoding.begun, 4)
            decoding.may_decode.set()
            await stops_at(decoding.decoded, admitted)
        finally:
            decoding.may_decode.set()
            decoding.may_answer.set()
        return await replies

    with ThreadPoolExecutor(1) as thread:
        assert [reply.body for reply in asyncio.run(main(thread))] == [b'"done"'] * 9


@pytest.mark.plain
def test_batched_endpoints_of_a_service():
    from hotdesk.frameworks.bentoml.common import _describing  # Importing BentoML takes a while.

    lanes = _describing.lanes(["/plain"], 1, {f"/{number}": 4 for number in range(20)})
    kept = _describing.deployment("Service", None, {}, workers=1, lanes=lanes).lanes
    assert [lane.paths for lane in kept[2:]] == [[f"/{number}"] for number in range(14)]


@pytest.mark.parametrize(
    ("key", "most"),
    [("height", 4096), ("width", 4096), ("num_inference_steps", 1000), ("batch_size", 64)],
)
def test_a_models_parameters(key, most):
    _limits.check({"target_size": {key: most}})
    with pytest.raises(BadRequest, match=f"may be at most {most}"):
        _limits.check({"target_size": {key: most + 1}})


def test_paths_in_a_services_metrics(monkeypatch):
    from hotdesk.frameworks.bentoml.common import _metrics

    traffic = _metrics.Traffic("limits", {}, endpoints=["/ask"], buckets=[1], rank=0)
    seen = []
    monkeypatch.setattr(traffic._total, "add", lambda _, labels: seen.append(labels["endpoint"]))
    for path in *(f"/items/{number}" for number in range(33)), "/ask", "/items/0":
        traffic.end(path, 200, traffic.begin(path))
    assert seen[31:] == ["/items/31", "other", "/ask", "/items/0"]


def test_a_path_in_the_access_log(server):
    assert server.get("/" + "0" * 2000).status == 200
    assert len(server.wait_for_log(r'"GET (/00+)" 200')[1]) == 1024


def test_an_apps_websocket_message(server):
    with client.connect(f"ws://127.0.0.1:{server.port}/", proxy=None) as websocket:
        assert "Send it as several" in websocket.recv(PATIENCE_S)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"name": "n" * 257}, "1 to 256 bytes"),
        ({"route_prefix": "/" + "r" * 1024}, "1 to 1024 bytes"),
        ({"target": "many.yaml"}, "a list of 0 to 1024"),
    ],
    ids=["name", "route", "apps"],
)
def test_names_and_apps(server, flags, message):
    apps = [{"target": "main:app", "name": f"a{n}", "route_prefix": f"/{n}"} for n in range(1025)]
    server.project.write("many.yaml", json.dumps({"apps": apps}))
    with order(server, {"target": "main:app", **flags}) as connection:
        assert message in read_reply(connection).text


def test_updates_and_commands_at_once(server):
    server.project.write("slow.py", "import signal; signal.pause()")
    waiting = [order(server, {"target": "slow:app", "name": "slow"})]
    try:
        waiting += [order(server, {"target": "slow:app", "progress": True}) for _ in range(31)]
        for connection in waiting[1:]:
            assert connection.recv(12) == b"HTTP/1.1 200"
        waiting.append(order(server, {"target": "main:app"}))
        assert "32 updates are waiting already" in read_reply(waiting[-1]).text

        waiting += [order(server) for _ in range(257 - len(waiting))]
        assert read_reply(waiting[-1]).status == 503
    finally:
        for connection in reversed(waiting):
            connection.close()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run a:b --replicas 1025", "from 1 to 1024"),
        ("run a:b --replicas-per-process 65", "from 1 to 64"),
        ("run a:b --max-ongoing-requests 65536", "from 1 to 65535"),
        ("run a:b --num-gpus 65", "to 64"),
        ("run a:b --max-memory 16", "Give it a unit"),
        ("bench --max-clients 513", "from 1 to 512"),
        ("bench --data @/dev/zero", "larger than 256 MiB"),
        (f"balancer a:b --listen=127.0.0.1:1 {NODES}", "1024"),
    ],
    ids=range(8),
)
def test_flags(project, words, message):
    done = project.hotdesk(*words.split())
    assert done.returncode == 2 and message in done.stderr


def bind(*arguments):
    return _deployment.deployment(type("Model", (), {})).bind(*arguments)


def test_deployments_in_an_app():
    assert len(_graph.flatten(bind(*(bind() for _ in range(255))))) == 256
    with pytest.raises(UserError, match="may have 256 deployments"):
        _graph.flatten(bind(*(bind() for _ in range(256))))


def test_a_models_id():
    handle = _handles.DeploymentHandle("Model", "app")
    handle.options(multiplexed_model_id="m" * 1024)
    with pytest.raises(TypeError, match="at most 1024"):
        handle.options(multiplexed_model_id="m" * 1025)


def test_a_deployed_pickle():
    assert _shipping.Shipment(bind(os.urandom(250 << 10)), is_held_here=False).label["data"]
    with pytest.raises(ValueError, match="a running server takes 262,144"):
        _shipping.Shipment(bind(os.urandom(256 << 10)), is_held_here=False)


def test_a_file_in_logs_dir(tmp_path):
    (path := tmp_path / "a.log").touch()
    os.truncate(path, 512 << 20)
    handler = _logs._open_file(str(tmp_path), path.name)
    handler.emit(logging.makeLogRecord({"msg": "more"}))
    handler.close()
    assert path.read_text() == "more\n" and (tmp_path / "a.log.1").exists()


@pytest.mark.plain
def test_an_images_pixels():
    def chunk(content):
        size, check = struct.pack(">I", len(content) - 4), struct.pack(">I", zlib.crc32(content))
        return size + content + check

    header = chunk(b"IHDR" + struct.pack(">IIB4x", 14_000, 14_000, 8))
    with pytest.raises(BadRequest, match="exceeds limit of 178956970 pixels"):
        _codec.decode_image(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))


@pytest.mark.plain
def test_audio(monkeypatch):
    def silence(rate, frames):
        with wave.open(content := io.BytesIO(), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes(bytes(2 * frames))
        return content.getvalue()

    def time_out(command, timeout, **_):
        raise subprocess.TimeoutExpired(command, timeout)

    monkeypatch.setattr(_files.shutil, "which", lambda _: None)
    assert len(_files.audio(silence(1, 3600), 1)) == 3600
    with pytest.raises(BadRequest, match="longer than 3600 s"):
        _files.audio(silence(1, 3601), 1)
    with pytest.raises(BadRequest, match="only 16-bit WAV"):
        _files.audio(silence(384_001, 100), 16_000)
    monkeypatch.setattr(_files.shutil, "which", str)
    monkeypatch.setattr(_files.subprocess, "run", time_out)
    with pytest.raises(BadRequest, match="over 120 s to decode"):
        _files.audio(b"", 16_000)


def test_lines_of_requirements(tmp_path, monkeypatch):
    monkeypatch.setattr(requirements, "LINES_MAX", 10)
    (tmp_path / "more.txt").write_text("a\n" * 5)
    (path := tmp_path / "requirements.txt").write_text("-r more.txt\n" * 2)
    with pytest.raises(UserError, match="over 10 lines of requirements"):
        layers.for_file(str(path))


def test_files_that_are_watched(tmp_path, monkeypatch):
    for name, value in {"FILES_MAX": 6, "_data": [], "_stamps": {}, "_modules": {}}.items():
        monkeypatch.setattr(sources, name, value)
    monkeypatch.setattr(layers, "_LOCAL_FILES_MAX", 4)
    for number in range(8):
        (tmp_path / f"{number}.py").touch()
    sources.include_folder(str(tmp_path))
    for path in tmp_path.iterdir():
        sources._record(str(path))
    assert (len(sources._data), len(sources._stamps)) == (3, 6)
    assert 3 <= len(list(layers._stamps(str(tmp_path)))) <= 4


def test_text_that_a_version_keeps_searches_and_compares(tmp_path, monkeypatch):
    state = {"_data": [], "_stamps": {}, "_modules": {}, "_snapshot": {}, "_is_recording": True}
    for name, value in {**state, "KEPT_BYTES_MAX": 50, "_SEARCHED_FILES_MAX": 3}.items():
        monkeypatch.setattr(sources, name, value)
    monkeypatch.syspath_prepend(tmp_path)
    for number in range(9):
        (tmp_path / f"link{number}.py").write_text(f"import link{number + 1}\n")
    sources._record(str(tmp_path / "link0.py"))
    described = sources.describe("")
    assert sum(path.startswith(str(tmp_path)) for path in described["sources"]) == 4
    kept = marshal.loads(base64.b64decode(described["snapshot"]))
    assert [type(text) for text in kept.values()] == [bytes, bytes, int, int]  # Or checksums.

    (data := tmp_path / "data").write_bytes(bytes(64 << 10))
    assert sources._content_if_small(str(data))
    data.write_bytes(bytes((64 << 10) + 1))
    assert sources._content_if_small(str(data)) is None


def test_an_apps_description(project):
    project.write(
        "main.py",
        """
        from ray import serve

        @serve.deployment(user_config="x" * (9 << 20))
        class Model:
            def reconfigure(self, config):
                pass

        app = Model.bind()
        """,
    )
    assert "larger than 8 MiB" in project.hotdesk("check", "main:app").stderr


def test_an_error_at_start():
    text = _control.describe_error(UserError("<" + "e" * 200_000 + ">"))
    assert (text[0], text[-1]) == ("<", ">") and len(text) < 100_010


def test_a_silent_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTDESK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(archives, "SILENCE_S_MAX", 0.01)
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(UserError, match="timed out"),
    ):
        archives.fetch(f"http://127.0.0.1:{mute.getsockname()[1]}/a.zip", token=None)


def test_a_calls_body(server):
    [control] = (server.project.scratch / "run").glob("*.sock")
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(f"\0hotdesk-calls/{control.name}")
        line.settimeout(PATIENCE_S)
        line.sendall(head("/", f"Content-Length: {(4 << 30) + 1}", method="POST"))
        assert read_reply(line).status == 413
