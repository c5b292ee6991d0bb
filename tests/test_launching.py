"""Replicas that are started by exec, and the process trees that end with a replica."""

import sys

from commands import deploy_command
from harness import is_alive, wait_for


def test_a_command_gets_its_arguments_folder_and_environment_with_no_shell(project, puppet):
    server = puppet.serve()
    seen = project.write("work/seen", "")
    script = 'echo "$1 $COLOUR $OMP_NUM_THREADS" > seen; exit 3'
    reply = deploy_command(
        project, ["sh", "-c", script, "sh", "$HOME *"], env={"COLOUR": "red"}, folder=seen.parent
    )
    assert "its process exited with status 3" in reply.json()["error"]
    *words, threads = seen.read_text().split()
    assert (words, threads.isdigit()) == (["$HOME", "*", "red"], True)
    assert "importing" not in server.log().partition("is awake")[2]

    error = deploy_command(project, ["no-such-program"]).json()["error"]
    assert "cannot run no-such-program: No such file or directory" in error


def test_a_command_that_closes_its_socket_is_killed_with_its_tree(project, puppet):
    puppet.serve()
    script = (
        "import os, subprocess, time;"
        "child = subprocess.Popen(['sleep', '300'], start_new_session=True);"
        "open('pids', 'w').write(f'{os.getpid()} {child.pid}');"
        "os.close(3); time.sleep(300)"
    )
    assert "signal 9" in deploy_command(project, [sys.executable, "-c", script]).json()["error"]
    pids = (project.path / "pids").read_text().split()
    wait_for(lambda: not any(map(is_alive, pids)))


def test_a_descendant_in_its_own_session_ends_with_a_replica_that_drains(project):
    project.write(
        "main.py",
        """
        import subprocess
        child = subprocess.Popen(["sleep", "300"], start_new_session=True)

        async def app(scope, receive, send):
            if scope["type"] == "http":
                await send({"type": "http.response.start", "status": 200})
                await send({"type": "http.response.body", "body": b"%d" % child.pid})
        """,
    )
    server = project.serve("main:app")
    first = server.get().json()
    assert project.hotdesk("deploy", "main:app", "--restart").returncode == 0
    wait_for(lambda: not is_alive(first))
    assert is_alive(server.get().json())
