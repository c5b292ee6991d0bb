"""What commands make of a reply that is refused, cut off or not HTTP, from a stand-in server."""

import contextlib
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

import pytest


def reply(status, body, missing_bytes=0):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body) + missing_bytes}\r\n\r\n{body}"


@contextlib.contextmanager
def stand_in(project, replies):
    """Answers each path with its text in `replies`, on a socket that commands find and on TCP."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.wfile.write(replies[self.path].encode())

        do_POST = do_GET

    path = f"{project.env['HOTDESK_RUNTIME_DIR']}/7-0.sock"
    project.hotdesk("status")  # Makes the folder.
    with contextlib.ExitStack() as stack:
        unix = stack.enter_context(socketserver.UnixStreamServer(path, Handler))
        tcp = stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), Handler))
        port = tcp.server_address[1]
        status = {"port": port, "url": f"http://127.0.0.1:{port}"}
        replies.setdefault("/status", reply(200, json.dumps(status)))
        for server in unix, tcp:
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
        yield


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("/status", ["status", "--json"]),
        ("/explain?window=30", ["explain", "--json"]),
        ("/delete", ["stop", "app"]),
        ("/", ["bench", "--path", "/"]),
    ],
    ids=["status", "explain", "stop", "bench"],
)
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (reply(503, "Busy\x1b."), "status 503: Busy\\u001b."),
        (reply(500, "{}\n"), "status 500: {}"),
        (reply(200, "{}\n", missing_bytes=1), "closed the connection before its answer had ended"),
        ("SSH-2.0\r\n\r\n{}\n", "the answer is not HTTP"),
    ],
    ids=["refused", "error with JSON", "cut", "not HTTP"],
)
def test_a_bad_reply_fails_the_command_and_is_named(project, path, command, text, complaint):
    with stand_in(project, {path: text}):
        done = project.hotdesk(*command)
    assert (done.returncode, done.stdout) == (1, "")
    assert complaint in done.stderr


def test_progress_is_printed_although_the_answer_never_comes(project):
    with stand_in(project, {"/delete": reply(200, '{"note": "draining"}\n', missing_bytes=9)}):
        done = project.hotdesk("stop", "app")
    assert done.returncode == 1
    assert done.stderr.startswith("hotdesk: draining\nhotdesk: error: the server closed")
