"""The access log on standard output, and hotdesk's own messages on standard error."""

import json
import os
import pty
import re
import select
import subprocess

import pytest
from harness import PATIENCE_S, head, read_reply, read_to_end

NOISY = """
    import os, subprocess, sys

    async def app(scope, receive, send):
        if scope["type"] == "http":
            print("by print", "x" * 1000)
            print("to standard error", "x" * 1000, file=sys.stderr)
            for _ in range(int(scope["path"][1:])):
                os.write(1, b"by descriptor " + b"x" * 1000 + b"\\n")
            subprocess.run(["echo", "by a child"], check=True)
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"%d" % sys.stdout.isatty()})
"""


def test_each_request_has_a_line_on_standard_output(puppet):
    server = puppet.serve(stdout=subprocess.PIPE)
    server.post("/echo?secret", b"four", {"X-Request-ID": "mine"})
    assert server.stop() == 0
    assert re.fullmatch(
        r'\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z 127\.0\.0\.1 "POST /echo\?\.\.\." 200 bytes=4 '
        r'queue_ms=\d+\.\d{3} run_ms=\d+\.\d{3} app="default" deployment="app" request_id="mine"\n',
        server.process.communicate(timeout=PATIENCE_S)[0].decode(),
    )


def test_requests_that_end_badly_have_their_lines_too(puppet):
    server = puppet.serve("--route-prefix", "/a")
    server.get("/a/fail")
    server.get("/elsewhere")
    read_to_end(server.connect(b"nonsense\r\n\r\n"))
    with server.connect(head("/a/hold?name=a")):
        puppet.wait_for("started a")
    server.wait_for_counts(running=0)
    assert server.stop() == 0
    assert re.findall(r'" (\d+) bytes=', server.log()) == ["500", "404", "400", "499"]


def test_the_access_log_can_be_turned_off(puppet):
    server = puppet.serve("--no-access-log", "--route-prefix", "/a", stdout=subprocess.PIPE)
    assert [server.get(path).status for path in ("/a", "/b")] == [200, 404]
    assert server.stop() == 0
    assert server.process.communicate(timeout=PATIENCE_S)[0] == b""


def test_whatever_a_client_sends_the_log_stays_one_line_of_text(puppet):
    server = puppet.serve(stdout=subprocess.PIPE)
    targets = [b'/scope/"\\', b"/scope/%0A%1B[2J", b"/scope/" + b"a" * 5000]
    targets += [b"/scope/\x1b[2J", b"/scope/\xff\xfe", b"/scope?\xc2\x9b\xff", b"/scope/\x7f"]
    for target in targets:
        sent = b'GET %s HTTP/1.0\r\nX-Request-ID: "\\\r\n\r\n' % target
        with server.connect(sent) as connection:
            read_reply(connection)
    assert server.stop() == 0

    lines = server.process.communicate(timeout=PATIENCE_S)[0].decode().split("\n")[:-1]
    assert len(lines) == len(targets)
    assert all(line.isprintable() and len(line) < 1300 for line in lines)
    quoted = [json.loads(each) for each in re.findall(r'"(?:\\.|[^"\\])*"', lines[0])]
    assert quoted == ['GET /scope/"\\', "default", "app", '"\\']


def test_a_pipe_that_no_one_reads_stalls_nothing_and_its_losses_are_counted(puppet):
    server = puppet.serve("--route-prefix", "/a", stdout=subprocess.PIPE)
    batch = head("/" + "x" * 1000) * 19 + head("/" + "x" * 1000, "Connection: close")
    for _ in range(500):  # More than the pipe and the core will hold.
        assert read_to_end(server.connect(batch)).count(b" 404 Not Found") == 20
    assert server.get("/a/pid").status == 200

    output = bytearray()
    while b"dropped" not in output[-100_000:]:
        assert select.select([server.process.stdout], [], [], PATIENCE_S)[0]
        output += server.process.stdout.read1()
    assert server.stop() == 0
    text = (output + server.process.stdout.read()).decode()
    dropped = sum(map(int, re.findall(r"warning: (\d+) lines were dropped", text)))
    assert text.count("request_id=") + dropped == 10_001


def test_a_pipe_that_no_one_reads_does_not_hold_up_the_end(puppet):
    server = puppet.serve(stdout=subprocess.PIPE)
    for _ in range(100):
        server.get("/scope/" + "x" * 1000)
    assert server.stop() == 0


def test_an_app_that_prints_to_a_stalled_pipe_is_served_and_its_losses_are_counted(project):
    project.write("main.py", NOISY)
    server = project.serve("main:app", "--no-access-log", stdout=subprocess.PIPE)
    assert [server.get("/5000").text for _ in range(3)] == ["0"] * 3
    server.process.terminate()
    text = server.process.communicate(timeout=PATIENCE_S)[0].decode()
    dropped = sum(map(int, re.findall(r"warning: (\d+) lines were dropped", text)))
    assert dropped
    assert text.count("by ") + dropped == 3 * 5002


def test_an_app_that_prints_is_served_after_the_reader_has_gone(project):
    project.write("main.py", NOISY)
    server = project.serve("main:app", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    server.process.stdout.close()
    assert [server.get("/100").status for _ in range(3)] == [200] * 3
    assert server.stop() == 0


def test_a_terminal_stays_one_and_may_stall_too(project):
    project.write("main.py", NOISY)
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as written:
        server = project.serve("main:app", "--no-access-log", stdout=written)
        assert server.get("/1000").text == "1"
        assert b"by print" in shown.readline()
        assert server.stop() == 0


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_an_app_may_wrap_its_streams_again(project, stream):
    project.write(
        "main.py",
        f"""
        import codecs, gc, io, sys

        sys.{stream} = wrapper = io.TextIOWrapper(sys.{stream}.buffer, line_buffering=True)
        gc.collect()
        print("wrapped", file=sys.{stream})
        sys.{stream} = codecs.getwriter("utf-8")(wrapper.detach().raw)

        async def app(scope, receive, send):
            if scope["type"] == "http":
                print("detached", file=sys.{stream})
                sys.{stream}.close()
                raise ValueError("reported all the same")
        """,
    )
    server = project.serve("main:app")
    assert server.get().status == 500
    for text in "wrapped\n", "detached\n", "ValueError: reported all the same":
        server.wait_for_text(text)


def test_output_that_has_been_closed_harms_nothing(puppet):
    server = puppet.serve(stdout=subprocess.PIPE, preexec_fn=lambda: os.close(2))
    server.process.stdout.close()
    assert [server.get(path).status for path in ("/pid", "/fail", "/pid")] == [200, 500, 200]
    assert server.stop() == 0


def test_an_exception_is_logged_once_with_its_request_and_only_the_user_s_frames(puppet):
    server = puppet.serve()
    reply = server.get("/fail", {"X-Request-ID": "mine"})
    assert (reply.status, reply.text) == (500, "Internal Server Error")
    assert server.stop() == 0
    log = server.log()
    assert "hotdesk: error: request mine failed: Traceback" in log
    assert log.count("ValueError: the model went wrong") == 1
    assert {os.path.basename(path) for path in re.findall('File "(.*?)"', log)} == {"puppet_app.py"}


def test_control_characters_in_a_failure_do_not_reach_the_terminal(project):
    project.write("main.py", r"raise ValueError('\x1b[2J\0\udcff' + 'x' * 10_000_000)")
    log = project.refuse("main:app")
    assert r"ValueError: ?[2J\0\udcffxxx" in log
    assert len(log) < 200_000


def test_what_the_import_prints_appears_once_for_each_replica(project):
    project.write(
        "main.py", "print('no newline', end='')\nasync def app(scope, receive, send): ..."
    )
    server = project.serve("main:app", "--replicas", "3")
    assert server.stop() == 0
    assert server.log().count("no newline") == 3
