"""/metrics, as Prometheus and its own checker read it."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from urllib.parse import quote

import pytest
from harness import ROOT, Project, free_port, request, wait_for
from simgpu import SimulatedGpus

pytestmark = pytest.mark.xdist_group("metrics")

APP = """
import asyncio, os, threading, time
from pathlib import Path
import ray
from ray import serve
from ray.serve import metrics
from starlette.responses import Response

IMPORTS = ray.util.metrics.Counter("loads", "Models loaded.")

@serve.deployment(num_replicas=2, max_ongoing_requests=1, ray_actor_options={"num_gpus": 0.5})
class Model:
    def __init__(self):
        self.calls = metrics.Counter("calls", "Calls.\\nBy \\\\ user.", ("user", "route"))
        self.calls.set_default_tags({"user": "nobody"})
        self.sizes = metrics.Histogram("size_bytes", "Sizes.", boundaries=[1, 10])
        metrics.Gauge("pid", "Its process.").set(os.getpid())
        IMPORTS.inc()

    async def __call__(self, request):
        query = request.query_params
        if "code" in query:
            exec(query["code"])
        while "gate" in query and not Path(query["gate"]).exists():
            await asyncio.sleep(0.01)
        return Response(str(os.getpid()), int(query.get("status", 200)))

app = Model.bind()
"""

OURS = 'app="default",deployment="Model"'
THEIRS = 'application="default",deployment="Model"'


@pytest.fixture(scope="module")
def programs():
    folder = ROOT / "build/prometheus"
    subprocess.run([sys.executable, ROOT / "tools/debian.py", folder, "prometheus"], check=True)
    return folder / "usr/bin"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    gpus = SimulatedGpus([4096])
    with Project(tmp_path_factory.mktemp("metrics")) as project:
        project.write("main.py", APP)
        yield project, project.serve("main:app", env=gpus.env)


@pytest.fixture
def server(site):
    wait_for(lambda: len(site[1].replica_pids()) == 2)
    return site[1]


def page(server):
    return request(server.admin_port, "GET", "/metrics").text


def samples(server):
    lines = [line.rpartition(" ") for line in page(server).split("\n") if line[:1] not in "#"]
    assert len({name for name, _, _ in lines}) == len(lines)
    return {name: float(value) for name, _, value in lines}


def wait_for_sample(server, name, value):
    wait_for(lambda: samples(server).get(name) == value)


def run(server, code):
    reply = server.get(f"/?code={quote(code)}")
    assert reply.status == 200, server.log()
    return int(reply.text)


def run_on_both(site, code, gate):
    project, server = site
    replies = [server.later("GET", f"/?gate={gate}&code={quote(code)}") for _ in range(2)]
    server.wait_for_counts(running=2)
    project.write(gate, "")
    return [int(reply.result().text) for reply in replies]


def test_requests_are_counted_by_status_and_timed(server):
    before = samples(server)
    assert [server.get(f"/?status={status}").status for status in (418, 418, 507)]
    added = {name: value - before.get(name, 0) for name, value in samples(server).items()}
    assert added[f'hotdesk_requests_total{{{OURS},status="418"}}'] == 2
    assert added[f"hotdesk_request_errors_total{{{OURS}}}"] == 1
    assert added[f'hotdesk_request_duration_seconds_bucket{{{OURS},le="500"}}'] == 3
    assert added[f"hotdesk_request_queue_seconds_count{{{OURS}}}"] == 3
    assert before[f'hotdesk_replicas{{{OURS},state="awake"}}'] == 2
    assert before['hotdesk_gpu_memory_bytes{gpu="0"}'] == 4096 << 20


def test_waiting_requests_are_a_gauge(site, server):
    replies = [server.later("GET", "/?gate=waiting") for _ in range(5)]
    wait_for_sample(server, f"hotdesk_requests_waiting{{{OURS}}}", 3)
    wait_for_sample(server, f"hotdesk_requests_running{{{OURS}}}", 2)
    site[0].write("waiting", "")
    assert all(reply.result().status == 200 for reply in replies)
    assert samples(server)[f"hotdesk_requests_waiting{{{OURS}}}"] == 0


def test_users_counters_and_histograms_are_merged_and_outlive_a_replica(site, server):
    calls = f'ray_calls_total{{{THEIRS},route="/",user="nobody"}}'
    pids = run_on_both(site, "self.calls.inc(2)\nfor n in 1, 5, 50: self.sizes.observe(n)", "g")
    wait_for_sample(server, calls, 4)
    wait_for_sample(server, f"ray_size_bytes_sum{{{THEIRS}}}", 112)

    def gauges():
        return {value for name, value in samples(server).items() if name.startswith("ray_pid{")}

    loads = samples(server)["ray_loads_total"]
    assert gauges() == set(pids)
    os.kill(pids[0], signal.SIGKILL)
    wait_for_sample(server, "ray_loads_total", loads + 1)
    wait_for(lambda: gauges() == set(server.replica_pids()))
    seen = samples(server)
    assert seen[calls] == 4
    buckets = [f'ray_size_bytes_bucket{{{THEIRS},le="{bound}"}}' for bound in ("1", "10", "+Inf")]
    assert [seen[bucket] for bucket in buckets] == [2, 4, 6]


def test_a_nan_does_not_take_other_values_with_it(server):
    code = "c, g = ray.util.metrics.Counter('sum', 'C.'), ray.util.metrics.Gauge('last', 'G.')\n"
    run(server, code + "for n in 2, 3, float('nan'): c.inc(n), g.set(n)")
    wait_for_sample(server, "ray_sum_total", 5)
    wait_for(lambda: re.search(r"^ray_last\{.*\} 3$", page(server), re.M))


def test_a_thread_may_record_after_its_request(server):
    run(server, "threading.Timer(0.2, ray.util.metrics.Counter('late', 'Late.').inc).start()")
    wait_for_sample(server, "ray_late_total", 1)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("self.calls.inc(0)", "ValueError: a counter goes up by more than 0"),
        ("self.calls.inc(tags={'user': 1})", "TypeError: the values of tags must be strings"),
        ("metrics.Gauge('g', '', ('k',)).set(1)", "ValueError: g needs a value for the tags k"),
        ("metrics.Histogram('h')", "ValueError: h needs boundaries"),
    ],
)
def test_misuse_raises_as_in_ray(server, code, error):
    assert server.get(f"/?code={quote(code)}").status == 500
    server.wait_for_text(error)


def test_labels_are_bounded(server):
    code = "c = metrics.Counter('ids', 'Ids.', ('id',))\n"
    code += "for n in range({}): c.inc(1, {{'id': str(n)}})"
    dropped = samples(server)["hotdesk_user_samples_dropped_total"]
    run(server, code.format("1200"))
    wait_for_sample(server, "hotdesk_user_samples_dropped_total", dropped + 200)
    run(server, code.format("5000, 5050"))
    wait_for_sample(server, "hotdesk_user_samples_dropped_total", dropped + 250)
    assert page(server).count("\nray_ids_total{") == 1000
    assert server.log().count("ray_ids_total, and that is dropped: it has 1,000 series") == 1

    for status in range(420, 470):
        server.get(f"/path{status}?status={status}")
    statuses = re.findall(r'hotdesk_requests_total\{.*status="(\w+)"', page(server))
    assert len(statuses) == 33 and statuses[-1] == "other"


HOSTILE = r"""
self.calls.inc(1, {"user": 'a"} 9\nforged 1\\\0\udcff é'})
self.sizes.observe(float("nan"))
metrics.Gauge("infinite", "Inf.").set(float("inf"))
metrics.Gauge("has space", "Space.").set(1)
metrics.Gauge("bad_label", "Bad.", ("a-b",)).set(1, {"a-b": "c"})
metrics.Histogram("bad_le", "Bad.", [1], ("le",)).observe(1, {"le": "1"})
metrics.Histogram("twice", "First.", [1]).observe(1)
metrics.Histogram("twice", "Other buckets.", [2]).observe(1)
metrics.Gauge("twice", "Other kind.").set(1)
metrics.Gauge("twice_count", "Clash.").set(1)
metrics.Counter("undescribed").inc()
"""


def test_promtool_accepts_the_page_whatever_users_record(server, programs):
    run(server, HOSTILE)
    wait_for_sample(server, f"ray_undescribed_total{{{THEIRS}}}", 1)
    command = [programs / "promtool", "check", "metrics"]
    result = subprocess.run(command, input=page(server), capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert samples(server)[f"ray_twice_count{{{THEIRS}}}"] == 1
    assert r'user="a\"} 9\nforged 1\\?? é"' in page(server)
    server.wait_for_text("it was first recorded with other buckets")


def test_prometheus_scrapes_it(site, server, programs):
    project, port = site[0], free_port()
    run(server, "ray.util.metrics.Counter('scraped').inc(7)")
    job = {
        "job_name": "hotdesk",
        "static_configs": [{"targets": [f"127.0.0.1:{server.admin_port}"]}],
    }
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    command = [
        programs / "prometheus",
        f"--config.file={project.write('prometheus.yml', json.dumps(config))}",
        f"--storage.tsdb.path={project.path / 'tsdb'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]

    def ask(query):
        with contextlib.suppress(OSError):
            reply = request(port, "GET", f"/api/v1/query?query={quote(query)}")
            results = reply.json()["data"]["result"] if reply.status == 200 else []
            return [float(result["value"][1]) for result in results]

    with subprocess.Popen(command) as prometheus:
        try:
            wait_for(lambda: ask("ray_scraped_total") == [7])
            assert ask(f"hotdesk_requests_waiting{{{OURS}}}") == [0]
            assert ask("histogram_quantile(0.5, hotdesk_request_duration_seconds_bucket)")[0] > 0
        finally:
            prometheus.kill()
