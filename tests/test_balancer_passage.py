"""What passes through HAProxy to one node, and to which of its apps."""

import contextlib
import functools
import http.client
import json
import ssl
from urllib.parse import quote

import pytest
from fleet import Proxy, start_nodes, write_apps
from harness import PATIENCE_S, Project, begin_reply, head, request, wait_for
from programs import make_certificate
from puppet import Puppet
from websockets.sync import client

pytestmark = pytest.mark.xdist_group("balancer")

# Each is a name, a prefix, and the name of its backend.
ODD_APPS = [
    ("default", "/", "app.default"),
    ("a", "/a", "app.a"),
    ("a b", "/a/b", "app.a:20b"),
    ("a:20b", "/a+b", "app.a:3a20b"),
    ("nodes", "/é ||", "app.nodes"),
    ('"$PATH" #\'\\n', '/"$PATH" #\'\\n', "app.:22:24PATH:22:20:23:27:5cn"),
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("fleet")) as project:
        write_apps(project, *({"name": name, "route_prefix": at} for name, at, _ in ODD_APPS))
        yield project


@pytest.fixture(scope="module")
def puppet(project):
    return Puppet(project)


@pytest.fixture(scope="module")
def nodes(project, puppet):
    return start_nodes(project, 1, "hotdesk.yaml")


@pytest.fixture(scope="module")
def proxy(project, nodes):
    with Proxy(project, nodes, "hotdesk.yaml") as proxy:
        yield proxy


@pytest.mark.parametrize("name, prefix, backend", ODD_APPS)
def test_names_and_prefixes_stay_text(proxy, name, prefix, backend):
    # The limit rises, once requests prove short, only if the agent got the exact name.
    prefix = prefix.rstrip("/")
    [before] = proxy.metric("backend_sessions_total", backend)
    for path in prefix or "/", f"{prefix}/scope":
        assert proxy.get(quote(path, safe="/+")).json()["root_path"] == prefix
    assert proxy.metric("backend_sessions_total", backend) == [before + 2]
    wait_for(
        lambda: (
            proxy.get(quote(f"{prefix}/pid"))
            and proxy.metric("server_limit_sessions", backend) > [1]
        )
    )


def test_a_stream_passes_as_it_is_written(proxy, puppet):
    with proxy.connect(head("/drip?name=drip")) as connection:
        reply = begin_reply(connection)
        assert reply.readline() == b"first\n"
        puppet.open("drip")
        assert reply.read() == b"second\n"


def test_what_a_node_accepts_passes(proxy):
    body = bytes(range(256)) * 20_000
    headers = {f"x-{number}": "x" * 240 for number in range(240)}
    assert request(proxy.port, "POST", "/echo", body, headers).body == body


def test_tls_ends_at_the_proxy(project, nodes):
    name = "my site #1.pem"
    make_certificate(project.path, name, f"{name}.key")
    trust = ssl.create_default_context(cafile=project.path / name)
    with Proxy(project, nodes, "hotdesk.yaml", "--certificate", name) as proxy:
        client = http.client.HTTPSConnection(
            "127.0.0.1", proxy.port, context=trust, timeout=PATIENCE_S
        )
        with contextlib.closing(client):
            claims = {"X-Forwarded-Proto": "http"}
            client.request("GET", "/scope", headers=claims)
            assert json.load(client.getresponse())["scheme"] == "https"


def test_websockets_pass_and_leave_room_for_more(project):
    project.write(
        "main.py",
        """
        async def app(scope, receive, send):
            if scope["type"] == "websocket":
                await receive()
                await send({"type": "websocket.accept"})
                while text := (await receive()).get("text"):
                    await send({"type": "websocket.send", "text": text})
        """,
    )
    with Proxy(project, start_nodes(project, 1, "main:app"), "main:app") as proxy:
        url = f"ws://127.0.0.1:{proxy.port}/"
        connect = functools.partial(client.connect, url, proxy=None, open_timeout=PATIENCE_S)
        with connect() as first, connect() as second:
            for websocket, text in (first, "one"), (second, "two" * 100_000), (first, "three"):
                websocket.send(text)
                assert websocket.recv(PATIENCE_S) == text
