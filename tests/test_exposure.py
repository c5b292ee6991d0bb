"""What a web page that the user visits can ask of a loopback port."""

import pytest
from harness import head, read_reply

HANDLER = """
    class EndpointHandler:
        def __init__(self, path):
            self.calls = 0

        def __call__(self, data):
            self.calls += 1
            return self.calls
"""
APP = """
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body"})
"""
MACHINE = """
    allowed_origins: [https://ours.test, "http://ours.test:8080"]
    apps: [{target: model}, {target: "main:app", route_prefix: /own}]
"""


@pytest.fixture(autouse=True)
def _site(project):
    project.write("model/handler.py", HANDLER)
    project.write("main.py", APP)
    project.write("hotdesk.yaml", MACHINE)


def statuses(server, *origins, path="/", **headers):
    sent = ({"Origin": origin, "Content-Type": "text/plain", **headers} for origin in origins)
    return {server.post(path, b'{"inputs": 1}', each).status for each in sent}


def test_a_handler_refuses_foreign_pages_and_an_app_decides_for_itself(project):
    server = project.serve("hotdesk.yaml")
    lookalikes = "http://localhost.other.test", "http://127.0.0.1.other.test", "http://ours.test"
    assert statuses(server, "https://other.test", "null", "", "http:", *lookalikes) == {403}
    assert server.post("/", {"inputs": 1}).json() == 1
    assert statuses(server, "http://localhost:3000", "https://127.0.0.1", "http://[::1]:1") == {200}
    assert statuses(server, "https://ours.test", "http://ours.test:8080") == {200}
    assert statuses(server, "https://other.test", path="/own") == {200}


def test_a_foreign_page_is_refused_while_the_server_stops(project):
    server = project.serve("model")
    headers = "Origin: https://other.test", "Content-Length: 2", "Expect: 100-continue"
    with server.connect(head("/", *headers, method="POST")) as upload:
        assert upload.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        server.process.terminate()
        server.wait_for_log("stopping")
        upload.sendall(b"{}")
        assert read_reply(upload).status == 403


@pytest.mark.parametrize("flag", ["--allowed-origins=*", "--api-key-file=keys"])
def test_a_flag_or_a_key_lets_any_page_in(project, flag):
    project.write("keys", "0123456789abcdef")
    server = project.serve("model", flag)
    assert statuses(server, "https://other.test", Authorization="Bearer 0123456789abcdef") == {200}


@pytest.mark.parametrize("origins", ["ours.test", "https://ours.test/", "*,"])
def test_an_origin_that_no_browser_sends_is_an_error(project, origins):
    assert "like https://example.com" in project.refuse("model", "--allowed-origins", origins)
