"""The access log on standard output, and hotdesk's own messages on standard error."""

import json
import os
import re
import select
import subprocess

from harness import PATIENCE_S, head, read_reply, read_to_end


def test_each_request_has_a_line_on_standard_output(puppet):
    server = puppet.serve(stdout=subprocess.PIPE)
    server.post("/echo?", b"four", {"X-Request-ID": "mine"})
    assert server.stop() == 0
    assert re.fullmatch(
        r'\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z 127\.0\.0\.1 "POST /echo\?" 200 bytes=4 '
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


def test_what_the_import_prints_appears_once_however_many_replicas_fork(project):
    project.write(
        "main.py", "print('no newline', end='')\nasync def app(scope, receive, send): ..."
    )
    server = project.serve("main:app", "--replicas", "3")
    assert server.stop() == 0
    assert server.log().count("no newline") == 1
