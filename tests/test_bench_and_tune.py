"""`hotdesk bench` and `hotdesk tune`, on an app that sleeps, so that its latency is known."""

import json
import re
import signal
import subprocess

import pytest
from harness import HOTDESK, free_port, is_alive, wait_for
from simgpu import SimulatedGpus

APP = """
import fcntl, os, time
from ray import serve
from starlette.responses import Response, StreamingResponse

@serve.deployment(max_ongoing_requests=1, ray_actor_options={"num_gpus": int(os.getenv("GPUS", 0))})
class Model:
    async def __call__(self, request):
        query, body = request.query_params, await request.body()
        if "expects" in query and body != b'{"a": 1}' * int(query["expects"]):
            return Response("not \\x1b the sample", 422)
        if "json" in query and request.headers["content-type"] != "application/json":
            return Response("not JSON", 415)
        has_gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        with open("device", "w") as device:
            if "gpu_s" in query:  # Then more replicas gain nothing, and tuning soon ends.
                fcntl.flock(device, fcntl.LOCK_EX)
            time.sleep(float(query.get("gpu_s" if has_gpu else "cpu_s", 0)))
        headers = {"connection": query.get("then", "keep-alive")}
        return StreamingResponse(iter("ab"), headers=headers)

app = Model.bind()
"""


def test_bench_finds_the_knee_and_what_limits_it(project):
    project.write("main.py", APP)
    server = project.serve("main:app", "--replicas", "2", "--route-prefix", "/m")
    flags = ["--data", "[1]", "--step", "2", "--max-clients", "8"]
    done = project.hotdesk("bench", "--path", "/m?cpu_s=0.1&json", *flags)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[1:5]]
    rates = {int(row[0]): float(row[1]) for row in rows}
    assert list(rates) == [1, 2, 4, 8] and rates[1] <= 10 and max(rates.values()) <= 20
    # The knee is at 2 clients, unless the machine is busy. The table's figures are rounded.
    knee = int(re.search(r" at (\d) clients?: [\d.]+ requests/s", done.stdout)[1])
    shares = {clients: rate / max(rates.values()) for clients, rate in rates.items()}
    assert shares[knee] > 0.88 and all(shares[each] < 0.92 for each in shares if each < knee)
    assert "at-max-replicas" in done.stdout

    project.write("sample", '{"a": 1}' * 300_000)
    flags = ["--step", "0.1", "--max-clients", "3", "--json", "--data", "@sample"]
    before = server.deployment()["requests"]
    found = json.loads(
        project.hotdesk("bench", "--path", "/m?expects=300000&then=close", *flags).stdout
    )
    assert [(step["clients"], step["failures"]) for step in found["steps"]] == [
        (1, 0),
        (2, 0),
        (3, 0),
    ]
    assert server.deployment()["requests"] >= before + 7

    command = [
        HOTDESK,
        "bench",
        "--path=/m?expects=1",
        "--data=@-",
        "--step=0.1",
        "--max-clients=1",
    ]
    subprocess.run(command, env=project.env, input=b'{"a": 1}', check=True)

    refused = project.hotdesk("bench", "--path", "/m?expects=1")
    assert refused.returncode == 1
    assert "status 422: not \\u001b the sample" in refused.stderr


def test_a_step_in_which_requests_fail_is_not_the_knee(project):
    project.write("main.py", APP)
    project.serve("main:app", "--replicas=3", "--max-queued-requests=0")
    done = project.hotdesk("bench", "--path=/?cpu_s=0.1", "--step=0.3", "--json")
    found = json.loads(done.stdout)
    assert found["steps"][-1]["failures"] and "status 503" in done.stderr
    assert found["knee"]["failures"] == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["bench"], "you have no server running"),
        (["bench", "--data", "@absent"], "cannot read absent"),
        (["bench", "--header", "a: b\r\nc: d"], "--header takes one line"),
        (["bench", "--path", "/a b"], "percent-encoded"),
        (["tune"], "say what to tune"),
        (["tune", "absent:app"], "absent"),
        (["tune", "main:app", "--path", "/?expects=1"], "the sample request failed: status 422"),
    ],
)
def test_mistakes(project, arguments, complaint):
    project.write("main.py", APP)
    done = project.hotdesk(*arguments)
    assert done.returncode and complaint in done.stderr


@pytest.mark.plain
@pytest.mark.parametrize(
    ("gpu_s", "conclusion"), [(0.2, "not worth having"), (0.02, "is worth having")]
)
def test_tune_says_whether_the_gpu_is_worth_having(project, gpu_s, conclusion):
    project.write("main.py", APP)
    with SimulatedGpus([4096]) as gpus:
        flags = ["--path", f"/?cpu_s=0.1&gpu_s={gpu_s}", "--seconds", "30", "--cpus", "1"]
        done = project.hotdesk("tune", "main:app", *flags, env={**gpus.env, "GPUS": "1"})
    assert done.returncode == 0, done.stderr
    assert conclusion in done.stdout
    lines = done.stdout.partition("hotdesk.yaml:\n\n")[2]
    assert ("num_gpus: 0\n" in lines) == (conclusion == "not worth having")
    project.write("hotdesk.yaml", f"apps:\n  - target: main:app\n{lines}")
    checked = project.hotdesk("check", "hotdesk.yaml", "--no-gpu")
    assert (checked.returncode, "warning" in checked.stderr) == (0, False)


def test_a_trials_server_does_not_outlive_tune(project):
    project.write("main.py", "import os\nopen('pid', 'w').write(str(os.getpid()))\n" + APP)
    with subprocess.Popen([HOTDESK, "tune", "main:app"], cwd=project.path, env=project.env) as tune:
        pid = wait_for(
            lambda: (project.path / "pid").exists() and (project.path / "pid").read_text()
        )
        tune.send_signal(signal.SIGKILL)
    wait_for(lambda: not is_alive(pid))
    wait_for(lambda: not any((project.scratch / "run/trials").iterdir()))


def test_tune_tries_a_file_that_is_being_served_with_a_short_queue(project):
    project.write("main.py", APP)
    apps = [{"target": "main:app", "max_queued_requests": 1}]
    project.write("hotdesk.yaml", json.dumps({"agent_port": free_port(), "apps": apps}))
    server = project.serve("hotdesk.yaml")
    done = project.hotdesk("tune", "hotdesk.yaml", "--path=/?cpu_s=0.02", "--seconds=1", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["trials"][0]["requests_per_s"] > 0
    assert server.deployment()["requests"] == 0


def test_bench_encodes_the_route_that_it_chooses(project, puppet):
    puppet.serve("--route-prefix", "/my model?")
    done = project.hotdesk("bench", "--step", "0.1", "--max-clients", "1")
    assert done.returncode == 0, done.stderr


def test_bench_fails_if_the_server_ends_under_it(project, puppet):
    server = puppet.serve("--no-access-log")
    with subprocess.Popen([HOTDESK, "bench", "--step", "30"], env=project.env) as bench:
        wait_for(lambda: server.deployment()["requests"] > 1)
        server.stop(signal.SIGKILL)
    assert bench.returncode == 1


def test_tune_does_not_blame_the_app_for_no_gpu(project):
    project.write("main.py", APP)
    gpus = SimulatedGpus([4096])
    flags = "--no-gpu", "--seconds=1"
    done = project.hotdesk("tune", "main:app", *flags, env={**gpus.env, "GPUS": "1"})
    assert done.returncode == 0 and "asks for no GPU" not in done.stdout
