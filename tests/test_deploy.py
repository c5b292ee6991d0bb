"""deploy/: the chart against a real API server, and every command against the real programs."""

import json
import re
import shutil
import subprocess

import pytest
import yaml
from cluster import Cluster
from fleet import Proxy, start_nodes
from harness import HOTDESK, ROOT, request, wait_for
from programs import BARE_ENV, make_certificate, program
from puppet import TARGET

pytestmark = [pytest.mark.plain, pytest.mark.xdist_group("cluster")]

CHART = ROOT / "deploy/chart"
NAMESPACE = "/namespaces/models"

KEDA = {"engine": "keda", "prometheus": "http://prometheus.test:9090", "ongoingPerNode": 4}
EVERYTHING = {
    "target": TARGET[0],
    "args": [*TARGET[1:], "--name", "it's: #1", "--max-requests", 10_000_000, "--log-format=json"],
    "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    "apiKeySecret": "clients",
    "imagePullSecrets": [{"name": "registry"}],
    "nodes": {
        "gpus": 2,
        "drainSeconds": 300,
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "runtimeClassName": "nvidia",
    },
    "proxy": {"count": 2, "tlsSecret": "site", "port": 443},
    "autoscaling": {"engine": "hpa", "ongoingPerNode": 4},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not shutil.which("micromamba"):
        pytest.skip("Helm and Kubernetes are downloaded with micromamba, which is not on the PATH")
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        labels = {f"pod-security.kubernetes.io/{how}": "restricted" for how in ("enforce", "warn")}
        namespace = {"metadata": {"name": "models", "labels": labels}}
        assert cluster.call("POST", "/api/v1/namespaces", namespace)[0] == 201
        runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        assert cluster.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)[0] == 201
        yield cluster


def helm(cluster, *arguments, values):
    flags = [f"--set-json={key}={json.dumps(value)}" for key, value in values.items()]
    return cluster.helm(*arguments, CHART, "--namespace=models", "--set=image=app:1", *flags)


def render(cluster, values):
    """The objects, by kind and name."""
    done = helm(cluster, "template", "demo", values=values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pod_of(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    "values",
    [{}, EVERYTHING, {"apiKeySecret": "a", "autoscaling": KEDA, "podMonitor": {"enabled": True}}],
)
def test_the_chart_passes_lint(cluster, values):
    done = helm(cluster, "lint", "--strict", values=values)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "values, message",
    [
        ({"nodes": {"gpu": 2}}, "'gpu' not allowed"),
        ({"autoscaling": {"engine": "keda"}}, "Set autoscaling.prometheus"),
        ({"autoscaling": {"minNodes": 9}}, "minNodes is above"),
    ],
)
def test_a_mistake_in_the_values_is_named(cluster, values, message):
    done = helm(cluster, "template", "demo", values=values)
    assert done.returncode != 0 and message in done.stderr


def test_an_api_server_takes_the_chart_and_admits_its_pods_as_restricted(cluster):
    def get(group, kind, name):
        status, found = cluster.call("GET", f"{group}{NAMESPACE}/{kind}/{name}")
        assert status == 200, found
        return found["spec"]

    def admit(template):
        pod = {**template, "metadata": {**template["metadata"], "name": "trial"}}
        query = "dryRun=All&fieldValidation=Strict"
        return cluster.call("POST", f"/api/v1{NAMESPACE}/pods?{query}", pod)

    for values, gpus, grace_s in ({}, "1", 45), (EVERYTHING, "2", 315):
        done = helm(cluster, "upgrade", "--install", "demo", values=values)
        assert (done.returncode, done.stderr) == (0, "")

        for name, service in ("demo-proxy", "demo"), ("demo-node", "demo-node"):
            template = get("/apis/apps/v1", "deployments", name)["template"]
            status, pod = admit(template)
            assert status == 201, pod
            selector = get("/api/v1", "services", service)["selector"]
            assert selector.items() <= template["metadata"]["labels"].items()

        budget = get("/apis/policy/v1", "poddisruptionbudgets", "demo-node")
        assert budget["selector"]["matchLabels"] == selector
        assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == gpus
        assert pod["spec"]["terminationGracePeriodSeconds"] == grace_s

    scaler = get("/apis/autoscaling/v2", "horizontalpodautoscalers", "demo")
    assert scaler["scaleTargetRef"]["name"] == "demo-node"
    template["spec"]["securityContext"]["runAsUser"] = 0
    assert admit(template)[0] == 403


@pytest.mark.parametrize(
    ("values", "taints", "runtime"),
    [
        ({}, ["nvidia.com/gpu"], None),
        (EVERYTHING, ["spot", "nvidia.com/gpu"], "nvidia"),
        ({"nodes": {"gpus": 0}}, [], None),
    ],
)
def test_only_nodes_with_gpus_may_run_on_gpu_machines(cluster, values, taints, runtime):
    objects = render(cluster, values)
    node, proxy = pod_of(objects, "demo-node"), pod_of(objects, "demo-proxy")
    assert [each["key"] for each in node["tolerations"]] == taints
    assert node.get("runtimeClassName") == runtime
    assert proxy["tolerations"] == [] and "runtimeClassName" not in proxy


@pytest.mark.parametrize(("seconds", "grace_s"), [(None, 45), (0, 15), (300, 315)])
def test_nodes_get_a_drain_timeout_only_if_asked_since_it_cuts_streams(cluster, seconds, grace_s):
    objects = render(cluster, {} if seconds is None else {"nodes.drainSeconds": seconds})
    node, proxy = pod_of(objects, "demo-node"), pod_of(objects, "demo-proxy")
    flags = [each for each in node["containers"][0]["args"] if "drain" in each]
    assert flags == ([] if seconds is None else [f"--drain-timeout={seconds}"])
    assert {each["terminationGracePeriodSeconds"] for each in (node, proxy)} == {grace_s}


def test_keda_does_not_take_missing_metrics_for_an_idle_fleet(cluster):
    triggers = render(cluster, {"autoscaling": KEDA})["ScaledObject", "demo"]["spec"]["triggers"]
    assert [each["metadata"]["ignoreNullValues"] for each in triggers] == ["false"] * 2
    for each in triggers:  # No default stands in for the proxy's figure.
        assert re.match(r"sum\(haproxy_\w+\{[^}]*\}\)( \+ |$)", each["metadata"]["query"])


def test_the_proxy_pod_makes_a_config_that_haproxy_accepts(cluster, project):
    pod = pod_of(render(cluster, EVERYTHING), "demo-proxy")
    [writer], [haproxy] = pod["initContainers"], pod["containers"]
    [secret] = [volume["secret"] for volume in pod["volumes"] if "secret" in volume]
    make_certificate(project.path, *(item["path"] for item in secret["items"]))

    def here(words):
        return [re.sub("/(config|tls)/", f"{project.path}/", word) for word in words]

    env = {**project.env, "PATH": f"{HOTDESK.parent}:{BARE_ENV['PATH']}"}
    subprocess.run(here(writer["command"] + writer["args"]), cwd=project.path, env=env, check=True)
    config = (project.path / "haproxy.cfg").read_text()
    assert "backend app.it:27s:3a:20:231\n" in config
    assert " demo-node.models.svc.cluster.local:8000 agent-check agent-port 8001 " in config
    # With -c it reads the config, and neither listens nor resolves.
    command = [program("haproxy"), "-c", "-dW", *here(haproxy["command"][1:])]
    subprocess.run(command, env=BARE_ENV, check=True)


def test_hotdesk_takes_the_flags_of_the_node_pod(cluster, project):
    [node] = pod_of(render(cluster, EVERYTHING), "demo-node")["containers"]
    assert node["command"] == ["hotdesk", "run"]
    assert node["args"][-1] == f"--api-key-file={node['volumeMounts'][-1]['mountPath']}/keys"
    project.write("keys", "0123456789abcdef")
    done = project.hotdesk("check", "--json", *node["args"][:-1], "--api-key-file=keys")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["port"] == node["ports"][0]["containerPort"]


def test_the_autoscalers_read_metrics_that_show_waiting_requests(cluster, puppet, project):
    triggers = render(cluster, {"autoscaling": KEDA})["ScaledObject", "demo"]["spec"]["triggers"]
    waiting, ongoing = (re.findall(r"(\w+)\{", each["metadata"]["query"]) for each in triggers)
    scaler = render(cluster, EVERYTHING)["HorizontalPodAutoscaler", "demo"]["spec"]
    assert {each["external"]["metric"]["name"] for each in scaler["metrics"]} == {
        *waiting,
        *ongoing,
    }

    def total(names):
        ports = node.admin_port, proxy.metrics_port
        text = "".join(request(port, "GET", "/metrics").text for port in ports)
        values = re.findall(rf"^(?:{'|'.join(names)})\{{.*\}} (\S+)$", text, re.M)
        return sum(map(float, values))

    [node] = start_nodes(project, 1, *TARGET)
    with Proxy(project, [node], *TARGET) as proxy:
        replies = [puppet.hold(proxy, "first", "block")[0], node.later("GET", "/pid")]
        replies += [proxy.later("GET", "/pid") for _ in range(3)]
        wait_for(lambda: (total(waiting), total(ongoing)) == (4, 4))
        puppet.open("first")
        assert [reply.result().status for reply in replies] == [200] * 5


def test_the_inference_endpoints_recipe_serves_the_mounted_folder(project):
    def instruction(name, path):
        return json.loads(re.search(rf"^{name} (.*)", (ROOT / path).read_text(), re.M)[1])

    entrypoint = instruction("ENTRYPOINT", "deploy/Dockerfile")
    command = entrypoint + instruction("CMD", "docs/hugging-face.md")
    assert command[:2] == ["hotdesk", "run"]
    handler = """
        class EndpointHandler:
            def __init__(self, path): ...
            def __call__(self, data): return data["inputs"]
    """
    folder = project.write("repository/handler.py", handler).parent
    # The harness's own --host and --port come later, and so replace the recipe's.
    server = project.serve(*command[2:], env={"HF_MODEL_DIR": str(folder)})
    assert server.get("/health").status == 200
    assert server.post("/", {"inputs": "hello"}).json() == "hello"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit_on_a_machine_with_no_gpu_driver(project):
    text = (ROOT / "deploy/hotdesk.service").read_text()
    text = text.replace("/srv/hotdesk/venv/bin/hotdesk", str(HOTDESK))
    unit = project.write("hotdesk.service", text.replace("/usr/bin/nvidia-", "/absent/nvidia-"))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert unit.name not in done.stderr
