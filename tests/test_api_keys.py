"""--api-key-file. tests/c/test_keys.c has the file's format and the header's."""

import base64
import json
import os
import subprocess
import sys

import bentomls
import pytest
from fleet import Proxy, start_nodes
from harness import PATIENCE_S, Project, head, read_reply, request, wait_for
from websockets.exceptions import InvalidStatus
from websockets.sync import client

pytestmark = pytest.mark.xdist_group("api keys")

KEY, OTHER_KEY = "first-0123456789abcdef", "second-0123456789abcdef"
APP = """
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"inside"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.accept"})
            await send({"type": "websocket.send", "text": "inside"})
"""
HANDLER = """
    class EndpointHandler:
        def __init__(self, path):
            pass

        def __call__(self, data):
            return [[{"label": data["inputs"], "score": 1.0}]]
"""
SERVICE = """
    import bentoml

    @bentoml.service
    class Hello:
        def __is_ready__(self):
            return True

        @bentoml.api
        def hello(self) -> str:
            return "inside"
"""
MACHINE = """
    api_key_file: keys
    admin_host: 0.0.0.0
    apps:
      - {target: "main:app"}
      - {target: model, route_prefix: /model, replicas: 1}
"""


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("keyed")) as project:
        project.write("site/main.py", APP)
        project.write("site/model/handler.py", HANDLER)
        project.write("site/hotdesk.yaml", MACHINE)
        project.write("site/keys", f"# Ours\r\n{KEY}\r\n{OTHER_KEY}\r\n".encode("utf-8-sig"))
        [server] = start_nodes(project, 1, "site")
        server.project = project
        yield server
        assert "0123456789abcdef" not in server.log()


def test_a_request_needs_one_of_the_keys(keyed):
    for key in KEY, OTHER_KEY:
        assert keyed.post("/", b"body", bearer(key)).text == "inside"
    for headers in {}, bearer(KEY[:-1]), bearer(KEY + "x"), bearer(""):
        reply = keyed.get("/refused", headers)
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, 'Bearer realm="hotdesk"')
        assert "Bearer KEY" in reply.text
    keyed.wait_for_log('"GET /refused" 401')


def test_a_key_does_not_cover_the_next_request_on_its_connection(keyed):
    with keyed.connect(head("/", f"Authorization: Bearer {KEY}") + head("/")) as connection:
        assert [read_reply(connection).status for _ in range(2)] == [200, 401]


def test_only_health_probes_need_none(keyed):
    for path in "/-/healthz", "/model", "/model/health":
        assert keyed.get(path).status == 200
        assert keyed.post(path, b"{}").status == 401
    for path in "/-/routes", "/model/metrics", "/health", "/-/healthz/..", "/model/health/../..":
        assert keyed.get(path).status == 401
    assert keyed.get("/model/metrics", bearer(KEY)).status == 200


@pytest.mark.parametrize("framing", ["Content-Length: 100000000", "Transfer-Encoding: chunked"])
@pytest.mark.parametrize("path", ["/", "/-/healthz"])
def test_the_refusal_comes_before_the_body(keyed, framing, path):
    with keyed.connect(head(path, framing, "Expect: 100-continue")) as connection:
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_a_client_that_sends_its_body_regardless_gets_to_read_the_refusal(keyed):
    assert keyed.post("/", bytes(8 << 20)).status == 401


def test_websockets_need_a_key(keyed):
    url, options = f"ws://127.0.0.1:{keyed.port}/", {"proxy": None, "open_timeout": PATIENCE_S}
    with client.connect(url, additional_headers=bearer(KEY), **options) as websocket:
        assert websocket.recv(PATIENCE_S) == "inside"
    with pytest.raises(InvalidStatus, match="401"):
        client.connect(url, **options)


def test_an_admin_port_beyond_loopback_asks_a_browser_for_a_password(keyed):
    basic = {"Authorization": f"Basic {base64.b64encode(f'me:{KEY}'.encode()).decode()}"}
    for path in "/", "/status", "/metrics", "/_history":
        reply = request(keyed.admin_port, "GET", path)
        assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, 'Basic realm="hotdesk"')
        reply = request(keyed.admin_port, "GET", path, None, basic)
        assert reply.status == 200 and KEY not in reply.text
    assert request(keyed.admin_port, "GET", "/-/healthz").status == 200


def test_on_loopback_the_admin_port_gives_only_its_metrics_and_health_with_no_key(project):
    def statuses(paths, headers=None):
        return {request(server.admin_port, "GET", path, None, headers).status for path in paths}

    project.write("main.py", APP)
    project.write("keys", KEY)
    server = project.serve("main:app", "--api-key-file", "keys")
    private = "/", "/status", "/explain", "/_history"
    assert statuses(private) == {401}
    assert statuses(private, bearer(KEY)) == statuses(["/metrics", "/-/healthz"]) == {200}


@pytest.mark.plain
def test_inference_client_sends_its_token(keyed):
    from huggingface_hub import InferenceClient

    url = f"http://127.0.0.1:{keyed.port}/model"
    assert InferenceClient(url, token=KEY).text_classification("yes")[0].label == "yes"
    with pytest.raises(Exception, match="401"):
        InferenceClient(url, token="wrong").text_classification("yes")


@pytest.mark.plain
def test_bentomls_client_sends_its_token_and_a_services_own_probe_needs_none(project):
    project.write("service.py", SERVICE)
    project.write("keys", KEY)
    env = bentomls.env(project)
    server = project.serve(".", "--api-key-file=keys", env=env)
    paths = "/livez", "/readyz", "/metrics", "/schema.json"
    assert [server.get(path).status for path in paths] == [200, 200, 401, 401]

    url = f"http://127.0.0.1:{server.port}"
    code = f"import bentoml; print(bentoml.SyncHTTPClient({url!r}, token={KEY!r}).hello())"
    env = {**project.env, **env}
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"inside\n"


def test_bench_finds_a_key_by_itself(keyed):
    done = keyed.project.hotdesk("bench", "--path=/", "--step=0.1", "--max-clients=1", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["knee"]["failures"] == 0


def test_haproxy_checks_a_node_with_no_key_and_passes_on_its_clients(keyed):
    with Proxy(keyed.project, [keyed], "site") as proxy:
        proxy.wait_for_metric("server_check_code", 200, backend="app.main")
        assert [proxy.get("/", each).status for each in (bearer(KEY), {})] == [200, 401]


def test_keys_are_rotated_by_editing_the_file_and_a_mistake_locks_no_one_out(project):
    def status_with(key):
        return server.get("/", bearer(key)).status

    project.write("main.py", APP)
    os.symlink(project.write("old", KEY), project.path / "keys")
    server = project.serve("main:app", "--api-key-file", "keys")
    shown = json.loads(project.hotdesk("status", "--json").stdout)
    assert shown["api_key_file"] == str(project.path / "keys")

    os.symlink(project.write("new", OTHER_KEY), project.path / "link")
    os.replace(project.path / "link", project.path / "keys")
    wait_for(lambda: status_with(OTHER_KEY) == 200)
    assert status_with(KEY) == 401

    project.write("new", f'"{KEY}"')
    wait_for(lambda: status_with(OTHER_KEY) == 200 and "keys:1: a key has no quo" in server.log())
    project.write("new", KEY)
    wait_for(lambda: status_with(OTHER_KEY) == 401)
    assert "0123456789abcdef" not in server.log()


def test_nothing_is_served_with_a_file_that_is_missing_or_empty(project):
    project.write("main.py", APP)
    said = project.refuse("main:app", "--api-key-file", KEY)
    assert "cannot read the API key file: No such file" in said and KEY not in said
    project.write("keys", "\n")
    assert "keys has no key" in project.hotdesk("check", "main:app", "--api-key-file=keys").stderr


def test_a_server_that_asks_for_no_key_takes_no_target_that_wants_one(project):
    project.write("main.py", APP)
    project.write("hotdesk.yaml", "{api_key_file: keys, apps: [{target: 'main:app'}]}")
    project.serve("main:app")
    done = project.hotdesk("deploy", "hotdesk.yaml")
    assert done.returncode == 1 and "would serve it to anyone" in done.stderr
