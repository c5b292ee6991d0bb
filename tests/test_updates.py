"""`hotdesk deploy`, `hotdesk stop` and `--reload`."""

import contextlib
import http.client
import json
import os
import signal
import socket

import pytest
from harness import PATIENCE_S, is_alive, open_files, process_status, request, wait_for
from updating import (
    AWAITS_FILE,
    FAILS,
    begin,
    deploy,
    fail_to_deploy,
    traffic,
    versions_seen,
    wait_for_one_version,
    write_app,
    write_config,
)

ASGI = """
import os

async def app(scope, receive, send):
    if scope["type"] == "http":
        import words
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": f"{words.WORD} {os.getcwd()}".encode()})
"""

GRAPH = """
import asyncio
from pathlib import Path
from ray import serve

@serve.deployment
class {callee}:
    def version(self):
        return {version}

@serve.deployment
class Front:
    def __init__(self, callee):
        self.callee = callee

    async def __call__(self, request):
        while "gate" in request.query_params and not Path("gate").exists():
            Path("at-gate").touch()
            await asyncio.sleep(0.005)
        return {{"version": {version}, "callee": await self.callee.version.remote()}}

    async def __del__(self):
        Path("last-words-{version}").write_text(str(await self.callee.version.remote()))

app = Front.bind({callee}.bind())
"""


def test_new_code_takes_over_with_no_failed_request_and_the_old_is_freed(project):
    write_app(project, 1)
    server = project.serve("model:app", "--replicas", "2")
    processes, descriptors = len(project.pids()), len(open_files(server.process.pid))
    with traffic(server) as answers:
        for version in 2, 3:  # Same size, and perhaps the same second, so a .pyc looks fresh.
            write_app(project, version)
            assert deploy(project, "model:app") == {"default": "replaced"}
            assert server.get().json()["version"] == version
    assert {each["version"] for mine in answers for each in mine} == {1, 2, 3}
    assert len(server.replica_pids()) == 2
    wait_for_one_version(server)
    wait_for(lambda: len(project.pids()) <= processes)
    wait_for(lambda: len(open_files(server.process.pid)) <= descriptors)

    pids = server.replica_pids()
    assert deploy(project, "model:app") == {"default": "unchanged"}
    write_app(project, 3)
    assert deploy(project, "model:app") == {"default": "unchanged"}
    assert server.replica_pids() == pids
    assert deploy(project, "model:app", "--restart") == {"default": "replaced"}
    assert not set(server.replica_pids()) & set(pids)
    assert server.stop() == 0


def test_waiting_requests_move_over_and_a_running_one_is_not_cut_off(project):
    write_app(project, 1)
    server = project.serve("model:app", "--drain-timeout", "0.1")
    running = server.later("POST", "/?gate=open")
    wait_for((project.path / "at-open").exists)
    waiting = [server.later("POST", "/") for _ in range(3)]
    server.wait_for_counts(waiting=3)

    write_app(project, 2)
    deploy(project, "model:app")
    assert [each.result().json()["version"] for each in waiting] == [2, 2, 2]
    (old,) = server.status()["other_versions"]
    assert (old["state"], old["deployments"][0]["running"]) == ("stopping", 1)
    (project.path / "open").touch()
    assert running.result().json()["version"] == 1
    wait_for_one_version(server)


@pytest.mark.parametrize(
    "flags", [(), pytest.param(("--no-fork",), marks=pytest.mark.plain)], ids=["forked", "fresh"]
)
def test_an_update_that_fails_under_traffic_leaves_the_old_version_and_says_why(project, flags):
    """ray-project/ray#66252."""
    write_app(project, 1)
    server = project.serve("model:app", *flags)
    with traffic(server) as answers:
        project.write("model.py", "def oops(:\n")
        assert "SyntaxError" in fail_to_deploy(project, "model:app")
        write_app(project, 2, constructor=FAILS)
        said = fail_to_deploy(project, "model:app")
    assert "RuntimeError: the weights are corrupt" in said
    assert said.count("model.py") == 1
    assert versions_seen(answers) == [1]
    app = server.status()["apps"][0]
    assert app["state"] == "serving"
    assert "the weights are corrupt" in app["message"]
    assert "The last update of default failed" in project.hotdesk("status").stdout

    # Replicas that start later run the old version too, whatever is on the disk.
    (pid,) = server.replica_pids()
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: server.replica_pids() not in ([], [pid]))
    assert server.get().json()["version"] == 1

    write_app(project, 3)
    deploy(project, "model:app")
    assert server.status()["apps"][0]["message"] is None


@pytest.mark.plain
def test_a_version_that_starts_with_no_replicas_must_still_show_that_it_can(project):
    write_app(project, 1, module="a")
    write_config(project, a={"autoscaling_config": {"min_replicas": 0}})
    server = project.serve("serve.yaml")
    write_app(project, 2, module="a", constructor=FAILS)
    assert "corrupt" in fail_to_deploy(project, "serve.yaml")
    assert server.get("/a").json()["version"] == 1


def test_user_config_and_counts_change_with_no_restart(project):
    write_app(project, 1, module="a")
    write_app(project, 1, module="b")
    write_config(project, a={"user_config": 1}, b={})
    server = project.serve("serve.yaml", "--cpus", "4")
    first, other = server.get("/a").json(), server.get("/b").json()

    with traffic(server, "/a") as answers:
        write_config(project, a={"user_config": {1: [2.5]}, "num_replicas": 3}, b={})
        assert deploy(project, "serve.yaml") == {"a": "reconfigured", "b": "unchanged"}
        pids = server.replica_pids()
        assert len(pids) == 3
        assert first["pid"] in pids
        held = [server.later("POST", f"/a?gate=g{index}") for index in range(3)]
        wait_for(lambda: len(list(project.path.glob("at-g*"))) == 3)
        for index in range(3):
            (project.path / f"g{index}").touch()
        assert [each.result().json()["config"] for each in held] == [{"1": [2.5]}] * 3

        write_config(project, a={"user_config": "bad", "num_replicas": 1}, b={})
        assert "no such threshold" in fail_to_deploy(project, "serve.yaml")
        assert server.replica_pids() == pids

        write_config(project, a={"user_config": 4}, b={})
        assert deploy(project, "serve.yaml")["a"] == "reconfigured"
        assert len(server.replica_pids()) == 1
    assert answers[0][-1]["config"] == 4
    assert answers[0][-1]["pid"] in pids
    assert server.get("/b").json() == other


def test_a_user_config_is_tried_even_while_there_is_no_replica(project):
    idle = {"autoscaling_config": {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}}
    write_app(project, 1, module="a")
    write_config(project, a={**idle, "user_config": 1})
    server = project.serve("serve.yaml")
    write_config(project, a={**idle, "user_config": "bad"})
    assert "no such threshold" in fail_to_deploy(project, "serve.yaml")
    assert server.post("/a").json()["config"] == 1


def test_a_file_takes_effect_whole_and_removes_only_what_a_file_put_there(project):
    for module in "abc":
        write_app(project, 1, module=module)
    write_config(project, a={}, b={})
    server = project.serve("serve.yaml")
    assert deploy(project, "c:app", "--name", "c", "--route-prefix", "/c") == {"c": "added"}
    said = fail_to_deploy(project, "c:app", "--name", "d", "--route-prefix", "/a")
    assert "a and d both have the route prefix /a" in said

    write_app(project, 2, module="a")
    write_app(project, 1, module="e", constructor=FAILS)
    write_config(project, a={}, e={})
    fail_to_deploy(project, "serve.yaml")
    assert server.get("/-/routes").json() == {"/a": "a", "/b": "b", "/c": "c"}
    assert server.get("/a").json()["version"] == 1

    write_config(project, a={})
    assert deploy(project, "serve.yaml") == {"a": "replaced", "b": "removed"}
    assert server.get("/-/routes").json() == {"/a": "a", "/c": "c"}


def test_old_callers_keep_their_own_callees_to_the_last(project):
    project.write("graph.py", GRAPH.format(version=1, callee="Old"))
    server = project.serve("graph:app")
    slow = server.later("POST", "/?gate=1")
    wait_for((project.path / "at-gate").exists)
    with traffic(server) as answers:
        project.write("graph.py", GRAPH.format(version=2, callee="New"))
        deploy(project, "graph:app")
    assert all(each["version"] == each["callee"] for mine in answers for each in mine)
    assert answers[0][-1]["version"] == 2

    (project.path / "gate").touch()
    assert slow.result().json() == {"version": 1, "callee": 1}
    wait_for_one_version(server)
    assert (project.path / "last-words-1").read_text() == "1"
    assert project.hotdesk("stop").stdout == "stopped\n"
    assert server.process.wait(PATIENCE_S) == 0
    assert (project.path / "last-words-2").read_text() == "2"


@pytest.mark.plain
def test_a_target_is_read_and_run_in_the_commands_folder(project):
    write_app(project, 1)
    server = project.serve("model:app")
    project.write("there/main.py", ASGI)
    project.write("there/words.py", "WORD = 'one'")
    settings = "apps: [{target: 'main:app', route_prefix: /x}]\nmax_body_size: 1MiB\nmax_wiat: 3"
    project.write("there/hotdesk.yaml", settings)
    there = project.path / "there"

    def deploy_there(*flags):
        command = begin(project, "deploy", "hotdesk.yaml", *flags, cwd=there)
        printed, said = command.communicate(timeout=PATIENCE_S)
        assert command.returncode == 0, said
        return printed, said

    printed, said = deploy_there()
    assert printed == f"main: added, at http://127.0.0.1:{server.port}/x\n"
    assert "cannot change while it runs" in said
    assert "max_wiat" in said
    assert "is awake" in said

    # The module is first imported by a request, after its file has changed.
    project.write("there/words.py", "WORD = 'two'")
    assert server.get("/x").text == f"one {there}"
    assert "replaced" in deploy_there()[0]
    assert server.get("/x").text == f"two {there}"
    printed, said = deploy_there("--replicas", "2")
    assert "reconfigured" in printed
    assert "importing" not in said
    assert len(server.deployment(1)["replicas"]) == 2

    refused = project.hotdesk("deploy", "model:app", "--memory", "1GB")
    assert refused.returncode == 2
    assert "--memory cannot change while a server runs" in refused.stderr


@pytest.mark.plain
def test_new_weights_in_a_handlers_folder_are_new_code(project):
    handler = """
        class EndpointHandler:
            def __init__(self, path):
                self.weights = open(f"{path}/weights.txt").read()
            def __call__(self, data):
                return [self.weights]
    """
    project.write("endpoint/handler.py", handler)
    project.write("endpoint/weights.txt", "old")
    server = project.serve("endpoint")
    assert deploy(project, "endpoint") == {"endpoint": "unchanged"}
    project.write("endpoint/weights.txt", "new")
    assert deploy(project, "endpoint") == {"endpoint": "replaced"}
    assert server.post("/", {"inputs": ""}).json() == ["new"]
    project.write("endpoint/weights.txt", "new")
    assert deploy(project, "endpoint") == {"endpoint": "unchanged"}
    project.write("endpoint/adapters/second.bin", "more")
    assert deploy(project, "endpoint") == {"endpoint": "replaced"}


@pytest.mark.plain
def test_an_edit_that_keeps_the_files_size_and_date_is_not_hidden_by_its_bytecode(project):
    """This happens when a release is unpacked from a reproducible archive."""

    def unpack(word):
        os.utime(project.write("words.py", f"WORD = {word!r}"), (1e9, 1e9))

    project.write("main.py", f"import words{ASGI}")
    unpack("one")
    server = project.serve("main:app", env={"PYTHONDONTWRITEBYTECODE": ""})
    unpack("two")
    deploy(project, "main:app")
    assert server.get().text.startswith("two ")


def test_updates_wait_their_turn_and_one_whose_client_leaves_is_undone(project):
    write_app(project, 1)
    server = project.serve("model:app")
    write_app(project, 2, constructor=AWAITS_FILE)
    write_app(project, 3, module="later")
    stuck = begin(project, "deploy", "model:app")
    wait_for((project.path / "loading").exists)
    assert server.status()["apps"][0]["state"] == "updating"
    loading = server.status()["other_versions"][0]["deployments"][0]["replicas"][0]["pid"]
    second = begin(project, "deploy", "later:app")
    assert "waiting for an earlier update" in second.stderr.readline()
    assert server.get().json()["version"] == 1

    stuck.send_signal(signal.SIGINT)
    stuck.communicate(timeout=PATIENCE_S)
    second.communicate(timeout=PATIENCE_S)
    assert second.returncode == 0
    assert server.get().json()["version"] == 3
    wait_for(lambda: not is_alive(loading))


def test_sigterm_midway_finishes_the_old_requests_and_tells_the_client(project):
    write_app(project, 1)
    server = project.serve("model:app")
    running = server.later("POST", "/?gate=open")
    wait_for((project.path / "at-open").exists)
    write_app(project, 2, constructor=AWAITS_FILE)
    command = begin(project, "deploy", "model:app")
    wait_for((project.path / "loading").exists)

    server.process.terminate()
    assert "the server is stopping" in command.communicate(timeout=PATIENCE_S)[1]
    assert command.returncode == 1
    assert "the server is stopping" in fail_to_deploy(project, "model:app")
    (project.path / "open").touch()
    assert running.result().json()["version"] == 1
    assert server.process.wait(PATIENCE_S) == 0


def test_stopping_an_app_lets_it_finish_and_a_server_can_do_without_any(project):
    write_app(project, 1)
    server = project.serve("model:app")
    assert "there is no app named nope" in project.hotdesk("stop", "nope").stderr
    running = server.later("POST", "/?gate=open")
    wait_for((project.path / "at-open").exists)
    command = begin(project, "stop", "default")
    wait_for(lambda: server.status()["apps"][0]["state"] == "stopping")
    assert server.get().status == 404
    (project.path / "open").touch()
    assert command.communicate(timeout=PATIENCE_S)[0] == "default: removed\n"
    assert not is_alive(running.result().json()["pid"])

    assert server.status()["apps"] == []
    assert server.get("/-/routes").json() == {}
    assert project.hotdesk("status").returncode == 0
    assert deploy(project, "model:app") == {"default": "added"}

    stuck = server.later("POST", "/?gate=never")
    wait_for((project.path / "at-never").exists)
    assert project.hotdesk("stop", "--now").returncode == 0
    assert stuck.exception()
    assert "no server running" in project.hotdesk("stop").stderr


def test_stopping_an_app_does_not_wait_for_ever_on_a_version_that_was_replaced(project):
    write_app(project, 1)
    server = project.serve("model:app", "--drain-timeout", "0.1")
    stuck = server.later("POST", "/?gate=never")
    wait_for((project.path / "at-never").exists)
    deploy(project, "model:app", "--restart")
    assert project.hotdesk("stop", "default").returncode == 0
    assert stuck.result().status == 503


def test_update_requests_are_checked_and_no_port_takes_them(project):
    write_app(project, 1)
    server = project.serve("model:app")
    (path,) = (project.scratch / "run").glob("*.sock")

    def post(route, body):
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(path))
            connection.request("POST", route, body)
            answer = connection.getresponse()
            return answer.status, json.load(answer)["error"]

    assert post("/deploy", "[") == (400, "POST a JSON object to /deploy")
    assert post("/deploy", "{}")[0] == post("/delete", '{"name": 1}')[0] == 400
    assert post("/deploy", '{"target": "model:app", "flags": {"replicas": 1e9}}')[0] == 400
    assert post("/deploy", '{"manifest": {"version": 1, "apps": [7]}}')[0] == 422
    assert post("/deploy", '{"manifest": []}')[0] == 422
    assert "there is no file" in post("/deploy", '{"target": "missing.yaml"}')[1]
    assert request(server.admin_port, "POST", "/stop", {}).status == 404
    assert server.post("/stop", {}).json()["version"] == 1


def test_reload_follows_edits_and_outlasts_a_bad_one(project):
    write_app(project, 1)
    server = project.serve("model:app", "--reload", "--no-access-log")
    with traffic(server) as answers:
        project.write("fresh.py", "oops")
        write_app(project, 2, at_import="import fresh")
        server.wait_for_log("NameError[^$]*the old version goes on serving")
        project.write("fresh.py", "")
        server.wait_for_log("reloaded after")
    assert versions_seen(answers) == [1, 2]

    write_app(project, 3, constructor=AWAITS_FILE)
    wait_for((project.path / "loading").exists)
    write_app(project, 4)
    wait_for(lambda: server.get().json()["version"] == 4)
    assert server.stop() == 0


@pytest.mark.parametrize(("config", "fate"), [("fatal", "exited"), ("endless", "has hung")])
def test_settings_that_a_replica_does_not_survive_are_refused(project, config, fate):
    write_app(project, 1)
    write_config(project, model={"user_config": 1})
    server = project.serve("serve.yaml", "--hang-timeout", "1")
    write_config(project, model={"user_config": config})
    assert f"given them, a replica {fate}" in fail_to_deploy(project, "serve.yaml")
    assert server.get("/model").json()["config"] == 1


def test_a_flag_that_changes_a_replicas_cores_replaces_it(project):
    write_app(project, 1)
    project.serve("model:app")
    assert deploy(project, "model:app", "--num-cpus", "2") == {"default": "replaced"}


def test_stopping_an_app_cuts_off_anothers_call_on_a_version_that_was_replaced(project):
    for module in "ab":
        write_app(project, 1, module=module)
    write_config(project, a={}, b={})
    server = project.serve("serve.yaml", "--drain-timeout", "0.1")
    stuck = server.later("POST", "/a?calls=b&until=never")
    wait_for((project.path / "at-never").exists)
    write_app(project, 2, module="b")
    assert deploy(project, "serve.yaml") == {"a": "unchanged", "b": "replaced"}
    assert project.hotdesk("stop", "b").returncode == 0
    assert stuck.result().status == 503


def test_a_replica_that_is_stopped_as_it_comes_up_claims_nothing(project):
    write_app(project, 1, constructor=AWAITS_FILE + "\n        Path('loaded').touch()")
    go = project.write("go", "")
    server = project.serve("model:app")
    assert server.get().status == 200  # Later replicas may now claim as soon as they load.
    for name in "go", "loading", "loaded":
        (project.path / name).unlink()
    replies = [server.later("POST", "/?gate=end") for _ in range(2)]
    update = begin(project, "deploy", "model:app", "--replicas", "2")
    wait_for((project.path / "loading").exists)

    supervisor = process_status(server.replica_pids()[0], "PPid")
    os.kill(supervisor, signal.SIGSTOP)  # Only the supervisor signals replicas.
    try:
        update.kill()
        update.communicate(timeout=PATIENCE_S)
        wait_for(lambda: server.deployment()["replicas"][-1]["state"] == "draining")
        go.touch()
        wait_for((project.path / "loaded").exists)
        assert all(server.deployment()["running"] == 1 for _ in range(100))
    finally:
        os.kill(supervisor, signal.SIGCONT)
    project.write("end", "")
    assert [reply.result().status for reply in replies] == [200, 200]
