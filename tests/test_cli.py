"""`hotdesk run`, `check` and `status`: what they print, and one clear message for each mistake."""

import json
import re
import signal
import socket
import stat
import subprocess
from importlib import metadata

import pytest
from harness import HOTDESK, free_port, request
from puppet import TARGET


def only_error(output):
    assert output.count("hotdesk: error: ") == 1, output
    return output.partition("hotdesk: error: ")[2]


def test_help_lists_the_commands_and_each_has_its_own(project):
    overview = project.hotdesk("--help")
    assert (overview.returncode, overview.stderr) == (0, "")
    commands = re.findall(r"^  (\w+)  ", overview.stdout, re.M)
    assert {"run", "check", "status"} <= set(commands)
    for command in commands:
        result = project.hotdesk(command, "--help")
        assert (result.returncode, result.stderr) == (0, "")
        assert result.stdout.startswith(f"Usage: hotdesk {command} ")
        assert max(map(len, result.stdout.splitlines())) <= 100


def test_no_command_gives_the_help_and_fails(project):
    result = project.hotdesk()
    assert (result.returncode, result.stdout) == (2, "")
    assert "Usage: hotdesk COMMAND" in result.stderr


def test_the_version_is_the_package_s(project):
    assert project.hotdesk("--version").stdout == f"hotdesk {metadata.version('hotdesk')}\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve", 'there is no command "serve"'),
        ("run", "say what to run"),
        ("run a:b --prot 1", "there is no flag --prot, but there is --port"),
        ("run a:b --xyzzy", "there is no flag --xyzzy. See `hotdesk run --help`"),
        ("run a:b --workers 4", "there is no flag --workers. Use --replicas"),
        ("run a:b --port", "--port needs a value"),
        ("run a:b --host --port 1", "--host needs a value"),
        ("run a:b --port 65536", '--port takes a whole number from 0 to 65535, not "65536"'),
        ("run a:b --replicas=1.5", "--replicas takes a whole number"),
        ("run a:b --replicas 0", "--replicas takes a whole number from 1"),
        ("run a:b --cpus nan", "--cpus takes a number"),
        ("run a:b --max-body-size 1XB", "--max-body-size takes a size"),
        ("run a:b --no-fork=1", "--no-fork takes no value"),
        ("check a:b c:d", 'only key=value can follow the target, not "c:d"'),
        ("status now", 'status takes only flags, not "now"'),
    ],
)
def test_a_mistake_in_the_command_is_named(project, words, message):
    result = project.hotdesk(*words.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in only_error(result.stderr)


APP = "async def app(scope, receive, send): ..."
MISTAKES = {
    "no module": ("", "mian:app", "there is no module 'mian' in "),
    "module with .py": (APP, "main.py:app", "Leave out the .py: main:app"),
    "no attribute": (APP, "main:ap", "main.py has no attribute 'ap'. Did you mean 'app'?"),
    "no file": ("", "serve.yaml", "there is no file or folder 'serve.yaml'"),
    "path for a module": ("", "src/main:app", "give --app-dir"),
    "no folder": (APP, "main:app --app-dir nowhere", "cannot use the folder nowhere"),
    "not an app": ("app = 3", "main:app", "Name an ASGI app"),
    "WSGI": ("def app(environ, start): ...", "main:app", "looks like a WSGI app"),
    "arguments": (APP, "main:app size=3", "takes no key=value arguments"),
    "bad prefix": (APP, "main:app --route-prefix api", "the route prefix must be like /api"),
    "missing import": ("import nothing_here", "main:app", 'main.py", line 1'),
    "syntax": ("def app(:", "main:app", "SyntaxError"),
    "exit": ("raise SystemExit('no weights')", "main:app", "no weights"),
    "crash": ("import os; os._exit(9)", "main:app", "its process exited with status 9"),
}


@pytest.mark.parametrize(("code", "words", "message"), MISTAKES.values(), ids=MISTAKES)
def test_an_app_that_cannot_load_gives_one_message(project, code, words, message):
    project.write("main.py", code)
    error = only_error(project.refuse(*words.split()))
    assert message in error
    assert "hotdesk/worker" not in error
    assert "importlib" not in error


def test_check_fails_as_run_would(project):
    project.write("main.py", "1 / 0")
    result = project.hotdesk("check", "main:app", "--json")
    assert (result.returncode, result.stdout) == (1, "")
    assert "ZeroDivisionError" in only_error(result.stderr)
    assert not project.pids()


@pytest.mark.parametrize(
    ("factory", "message"), [("1 / 0", "ZeroDivisionError"), ("return None", "gives a NoneType")]
)
def test_a_factory_that_fails_gives_one_message(project, factory, message):
    project.write("main.py", f"def app(): {factory}")
    assert message in only_error(project.refuse("main:app", "--replicas", "3"))


@pytest.mark.parametrize("flag", ["--port", "--admin-port"])
def test_a_port_in_use_is_reported_before_the_import(project, puppet, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = project.hotdesk("run", *TARGET, "--port=0", "--admin-port=0", f"{flag}={port}")
    assert result.returncode == 1
    assert re.match(f"port {port} on 127.0.0.1 is in use.* {flag}$", only_error(result.stderr))
    assert not puppet.pids("imported")
    assert not project.pids()


def test_run_opens_its_port_and_prints_the_url_once_it_is_ready(puppet):
    puppet.open("hold-startup")
    server = puppet.start()
    puppet.wait_for("startup")
    assert server.status()["state"] == "starting"
    with pytest.raises(ConnectionRefusedError):
        server.get()
    server.wait_for_log(r"default/app is still loading, after \d+ s: 0 of 1 replicas awake")
    assert "ready" not in server.log()

    puppet.close("hold-startup")
    server.wait_for_log(f"ready at http://127.0.0.1:{server.port} ")
    assert server.get().status == 200


def test_port_0_picks_a_free_one(project, puppet):
    server = puppet.start("--port", "0", port=1)  # Given a port, the harness passes none.
    port = int(server.wait_for_log(r"ready at http://127.0.0.1:(\d+)")[1])
    assert request(port, "GET", "/").json()["server"] == ["127.0.0.1", port]
    assert json.loads(project.hotdesk("status", "--json").stdout)["port"] == port


def test_a_port_can_be_used_again_at_once(puppet):
    first = puppet.serve()
    assert first.get("/", {"Connection": "close"}).status == 200
    assert first.stop() == 0
    assert puppet.serve("--port", str(first.port), port=first.port).get().status == 200


def test_check_prints_what_would_run_and_starts_nothing(project, puppet):
    flags = "--replicas=4 --max-replicas=2 --max-ongoing-requests=3 --request-timeout=1.5 --port=1"
    result = project.hotdesk("check", *TARGET, *flags.split(), "--json")
    assert (result.returncode, result.stderr) == (0, "")
    found = json.loads(result.stdout)
    assert (found["host"], found["port"]) == ("127.0.0.1", 1)
    expected = {"framework": "asgi", "replicas": 2, "max_ongoing_requests": 3}
    expected |= {"max_queued_requests": None, "request_timeout_s": 1.5}
    assert expected.items() <= found["apps"][0]["deployments"][0].items()
    assert puppet.pids("imported")
    assert not puppet.pids("startup")
    assert not project.pids()


def test_what_the_import_prints_stays_out_of_check_s_answer(project):
    project.write("main.py", f"print('chatter')\n{APP}")
    result = project.hotdesk("check", "main:app", "--name", "mine")
    assert result.stderr == "chatter\n"
    assert "chatter" not in result.stdout
    assert re.search(r"^mine +/ +app +asgi +1 ", result.stdout, re.M)


def test_status_shows_replicas_and_counts(project, puppet):
    server = puppet.serve("--no-fork")
    server.get("/pid"), server.get("/pid"), server.get("/fail")
    _, pid = puppet.hold(server, "a", "block")
    for _ in range(2):
        server.later("GET", "/pid")
    server.wait_for_counts(waiting=2)

    table = project.hotdesk("status").stdout
    assert f"puppet_app:app is serving at http://127.0.0.1:{server.port}" in table
    assert re.search(r"^default +/ +app +1 awake +1 +2 +3 +1\b", table, re.M)
    assert "runs in fresh processes, because --no-fork was given" in table
    found = json.loads(project.hotdesk("status", "--json").stdout)
    assert found["pid"] == server.process.pid
    assert [each["pid"] for each in found["apps"][0]["deployments"][0]["replicas"]] == [pid]


def test_status_with_no_server_says_how_to_start_one(project):
    result = project.hotdesk("status")
    assert result.returncode == 1
    assert "no server running. Start one with `hotdesk run`" in only_error(result.stderr)


def test_status_with_several_servers_needs_a_port(project, puppet):
    servers = puppet.serve(), puppet.serve()
    for flags, message in ([], "several servers are running"), (["--port=1"], "no server of yours"):
        result = project.hotdesk("status", *flags)
        assert result.returncode == 1
        assert message in only_error(result.stderr)
        assert all(f"--port {server.port} " in result.stderr for server in servers)
    for server in servers:
        result = project.hotdesk("status", "--json", "--port", str(server.port))
        assert json.loads(result.stdout)["pid"] == server.process.pid


def test_only_its_user_can_reach_a_server_s_socket(project, puppet):
    puppet.serve()
    [path] = project.scratch.glob("run/*")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


def test_a_runtime_folder_that_others_can_write_to_is_not_used(project, puppet):
    folder = project.scratch / "run"
    folder.mkdir()
    folder.chmod(0o777)
    server = puppet.serve()
    server.wait_for_log("warning: .* not a folder that only you can write to")
    assert not list(folder.iterdir())


def test_the_admin_port_is_read_only_and_serves_no_app(puppet):
    server = puppet.serve()
    assert request(server.admin_port, "POST", "/status", b"{}").status == 405
    assert request(server.admin_port, "GET", "/pid").status == 404


def test_a_server_that_does_not_answer_is_not_mistaken_for_none(project, puppet):
    hung, healthy = puppet.serve(), puppet.serve()
    hung.process.send_signal(signal.SIGSTOP)
    try:
        done = project.hotdesk("stop")
    finally:
        hung.process.send_signal(signal.SIGCONT)
    assert done.returncode == 1 and f"pid {hung.process.pid} does not answer" in done.stderr
    assert healthy.get("/pid").status == 200


def test_output_that_cannot_be_written_is_a_failure(project):
    with open("/dev/full", "w") as full:
        command = [HOTDESK, "simulate", "--seed", "1", "--hours", "0.1", "--gpus", "8"]
        done = subprocess.run(command, env=project.env, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1 and b"cannot write the output" in done.stderr


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_admin_port_cannot_be_the_public_one(project, puppet, host):
    port = str(free_port())
    done = project.hotdesk("run", *TARGET, "--host", host, "--port", port, "--admin-port", port)
    assert done.returncode == 1 and "--admin-port" in done.stderr
    assert not puppet.pids("imported")


def test_the_two_ports_may_have_one_number_on_two_addresses(project, puppet):
    port = str(free_port())
    flags = "--host", "127.0.0.2", "--port", port, "--admin-port", port
    options = {"cwd": project.path, "env": project.env, "stderr": subprocess.PIPE}
    with subprocess.Popen([HOTDESK, "run", *TARGET, *flags], **options) as server:
        is_ready = any(b"ready at" in line for line in server.stderr)
        server.terminate()
    assert is_ready
