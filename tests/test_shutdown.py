"""Stopping: requests finish if they can, and no process is left whatever happens."""

import os
import signal

import pytest
from harness import PATIENCE_S, begin_reply, head, process_status, read_reply, wait_for
from puppet import body, sending, start


def begin_stopping(server):
    server.process.terminate()
    wait_for(lambda: server.status()["state"] == "stopping")


def exit_status(project, server):
    """Also requires that the core was the last to go."""
    status = server.process.wait(PATIENCE_S)
    assert not project.pids()
    assert not list(project.scratch.glob("run/*"))
    return status


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_lets_running_and_waiting_requests_finish(project, puppet, how):
    server = puppet.serve("--max-ongoing-requests", "1")
    running, pid = puppet.hold(server, "a")
    waiting = server.later("GET", "/pid")
    server.wait_for_counts(waiting=1)
    os.killpg(server.process.pid, how)  # As a terminal does.
    server.wait_for_log("stopping once 2 requests have finished")
    with pytest.raises(ConnectionRefusedError):
        server.get()

    puppet.open("a")
    assert running.result().json() == waiting.result().json() == pid
    assert waiting.result().headers["Connection"] == "close"
    assert exit_status(project, server) == 0
    assert puppet.pids("shutdown") == [pid]
    assert "error" not in server.log()


def test_sigterm_to_every_process_at_once_still_drains(project, puppet):
    server = puppet.serve()
    reply, pid = puppet.hold(server, "a", method="POST")
    for each in project.pids():
        os.kill(each, signal.SIGTERM)
    server.wait_for_log("stopping once")
    puppet.open("a")
    assert reply.result().json() == pid
    assert exit_status(project, server) == 0
    assert pid in puppet.pids("shutdown")


def test_an_idle_connection_does_not_delay_the_end(project, puppet):
    server = puppet.serve("--drain-timeout", "1000")
    with server.connect(head("/pid")) as used, server.connect():
        assert read_reply(used).status == 200
        server.process.terminate()
        assert exit_status(project, server) == 0


def test_an_upload_and_a_stream_that_have_begun_may_finish(project, puppet):
    server = puppet.serve()
    upload = server.connect(head("/echo", "Content-Length: 4", method="POST") + b"ha")
    with upload, server.connect(head("/drip?name=a")) as stream:
        answer = begin_reply(stream)
        begin_stopping(server)
        puppet.open("a")
        assert answer.read() == b"first\nsecond\n"
        upload.sendall(b"lf")
        assert read_reply(upload).body == b"half"
    assert exit_status(project, server) == 0


def test_work_that_follows_a_reply_may_finish(project, puppet):
    server = puppet.serve()
    assert server.get(sending(start(), body(), "a")).status == 200
    begin_stopping(server)
    puppet.open("a")
    assert exit_status(project, server) == 0
    assert puppet.pids("sent all")


def test_a_replica_that_dies_during_the_drain_is_replaced_for_those_waiting(project, puppet):
    server = puppet.serve()
    reply, pid = puppet.hold(server, "a")
    begin_stopping(server)
    os.kill(pid, signal.SIGKILL)
    puppet.wait_for("started a", times=2)
    puppet.open("a")
    assert reply.result().status == 200
    assert exit_status(project, server) == 0


@pytest.mark.parametrize("how", ["await", "block"])
def test_the_drain_timeout_ends_what_is_left(project, puppet, how):
    server = puppet.serve("--drain-timeout", "0.1", "--max-ongoing-requests", "1")
    running, _ = puppet.hold(server, "a", how)
    waiting = server.later("GET", "/pid")
    server.wait_for_counts(waiting=1)
    with server.connect(b"GET / HT"):
        server.process.terminate()
        for reply in running.result(), waiting.result():
            assert reply.status == 503
            assert "the server is stopping" in reply.text
        assert exit_status(project, server) == 0
    assert how == "await" or "did not finish in time" in server.log()


def test_a_second_signal_stops_at_once(project, puppet):
    server = puppet.serve("--drain-timeout", "1000")
    reply, _ = puppet.hold(server, "a", "block")
    begin_stopping(server)
    server.process.send_signal(signal.SIGINT)
    assert exit_status(project, server) == 1
    assert isinstance(reply.exception(), ConnectionError)


def test_a_signal_during_a_lifespan_s_start_up_lets_it_finish(project, puppet):
    puppet.open("hold-startup")
    server = puppet.start()
    pid = puppet.wait_for("startup")
    begin_stopping(server)
    puppet.close("hold-startup")
    assert exit_status(project, server) == 0
    assert puppet.pids("shutdown") == [pid]
    assert "error" not in server.log()


def test_a_signal_during_a_constructor_stops_it(project):
    project.write("main.py", "import time\ndef app(): print('constructing'); time.sleep(300)")
    server = project.start("main:app", "--drain-timeout", "1000")
    server.wait_for_log("constructing")
    server.process.send_signal(signal.SIGINT)
    assert exit_status(project, server) == 0
    assert "error" not in server.log()


def test_a_signal_during_the_import_stops_it(project):
    project.write("main.py", "import time; print('in the import'); time.sleep(300)")
    server = project.start("main:app")
    server.wait_for_log("in the import")
    server.process.send_signal(signal.SIGINT)
    assert exit_status(project, server) == 0
    assert "error" not in server.log()


def test_under_nohup_a_hangup_is_ignored(puppet):
    server = puppet.serve(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    server.process.send_signal(signal.SIGHUP)
    assert server.get("/pid").status == 200
    assert server.status()["state"] == "serving"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_core(project, puppet, how):
    server = puppet.serve("--replicas", "2")
    grandchildren = {server.get(path).json() for path in ("/spawn", "/spawn?session=own")}
    assert grandchildren <= set(project.pids())
    if how == signal.SIGKILL:
        puppet.hold(server, "a", "block")
    server.stop(how)
    wait_for(lambda: not project.pids())
    assert not list(project.scratch.glob("run/*"))


def test_nothing_outlives_the_keeper(project, puppet):
    server = puppet.serve("--replicas", "2")
    assert server.get("/spawn").json() in project.pids()
    _, pid = puppet.hold(server, "a", "block")
    os.kill(process_status(pid, "PPid"), signal.SIGKILL)
    assert server.process.wait(PATIENCE_S) == 1
    server.wait_for_text("the keeper process was killed")
    wait_for(lambda: not project.pids())
