"""hotdesk.yaml: several frameworks in one file, what beats what, and what is said of mistakes."""

import contextlib
import json
import re
import subprocess
import sys

import pytest
from harness import ROOT, free_port, request, wait_for
from hotdesk import frameworks, spec
from setting_rows import settings_table

COUNT_IMPORT = """
    import os
    with open(os.path.join(os.path.dirname(__file__), __name__ + ".imports"), "a") as file:
        file.write("x")
    AT_IMPORT = os.environ.get("MY_WORD")
"""
SERVE = """
    import ray
    from ray import serve

    @serve.deployment(max_ongoing_requests=7, max_queued_requests=3)
    class Model:
        def __init__(self, arguments=None):
            self.arguments = arguments

        def __call__(self):
            return [AT_IMPORT, self.arguments, ray.get_runtime_context().get_assigned_resources()]

    app = Model.bind()

    def build(arguments):
        return Model.bind(arguments)
"""
ASGI = """
    from starlette.responses import JSONResponse

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await JSONResponse([AT_IMPORT, scope["root_path"]])(scope, receive, send)
"""
HANDLER = """
    class EndpointHandler:
        def __init__(self, path):
            pass

        def __call__(self, data):
            return [AT_IMPORT, data["inputs"]]
"""
TWO_APPS = """
    http_options: {host: 0.0.0.0, port: 8123}
    applications:
      - {name: one, route_prefix: /one, import_path: "model:app"}
      - name: two
        route_prefix: /two
        import_path: model:app
        deployments:
          - name: Model
            autoscaling_config: {min_replicas: 2, initial_replicas: 5, max_replicas: 6}
"""


@pytest.fixture
def project(project):
    """The file is not in the folder that hotdesk is started in."""
    project.write("site/model.py", COUNT_IMPORT + SERVE)
    project.write("site/web.py", COUNT_IMPORT + ASGI)
    project.write("site/chat/handler.py", COUNT_IMPORT + HANDLER)
    project.write("site/serve.yaml", TWO_APPS)
    return project


def check(project, text, *flags, target="site"):
    """What would run, and the warnings."""
    project.write("site/hotdesk.yaml", text)
    result = project.hotdesk("check", target, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def counts(checked):
    return {
        app["name"]: tuple(app["deployments"][0][f"{end}_replicas"] for end in ("min", "max"))
        for app in checked["apps"]
    }


def read(project, text):
    """The manifest, whose settings tests/c/test_spec.c follows into the core."""
    project.write("site/hotdesk.yaml", text)
    site = str(project.path / "site")
    target = spec.Target(text=site, arguments={}, app_dir=site, name=None, route_prefix=None)
    return frameworks.read(target, settings_table())


def test_three_frameworks_share_a_server_and_each_is_imported_once(project):
    port = free_port()
    project.write(
        "site/hotdesk.yaml",
        f"""
        version: 1
        port: {port}
        cpus: 1
        max_body_size: 1 KB
        access_log: off
        apps:
          - target: model:build
            route_prefix: /model
            args: {{layers: [1, 2]}}
            env: {{MY_WORD: 1.10}}
            deployments:
              Model: {{num_cpus: 0.5}}
          - target: web:app
            route_prefix: /web
            env: {{MY_WORD: "${{MY_BASE}}!"}}
          - target: chat
            env: {{MY_WORD: no}}
            replicas: 1
        """,
    )
    server = project.serve("site", port=port, env={"MY_BASE": "base"})
    assert server.get("/model").json() == ["1.10", {"layers": [1, 2]}, {"CPU": 0.5}]
    assert server.get("/web").json() == ["base!", "/web"]
    assert server.post("/", {"inputs": "hi"}).json() == ["no", "hi"]
    assert server.post("/web", bytes(1001)).status == 413
    assert [app["name"] for app in server.status()["apps"]] == ["model", "web", "chat"]
    assert [path.read_text() for path in project.path.rglob("*.imports")] == ["x"] * 3
    assert "warning" not in server.log() and "POST" not in server.log()


def test_the_admin_port_comes_from_the_file(project):
    port, admin_port = free_port(), free_port()
    project.write("site/hotdesk.yaml", f"admin_port: {admin_port}\napps: [target: web:app]")
    command = [sys.executable, "-m", "hotdesk", "run", "site", "--port", str(port)]

    def answers():
        with contextlib.suppress(OSError):
            return request(admin_port, "GET", "/status").status == 200

    with subprocess.Popen(command, cwd=project.path, env=project.env) as process:
        try:
            wait_for(answers)
        finally:
            process.terminate()


def test_flags_beat_it_and_it_beats_the_frameworks_file_and_the_code(project):
    text = """
        port: 8200
        apps:
          - target: serve.yaml
            max_replicas: 4
            max_queued_requests: -1
            deployments:
              one/Model: {replicas: 3, max_ongoing_requests: 2}
    """
    checked, _ = check(project, text)
    one, two = (app["deployments"][0] for app in checked["apps"])
    assert (checked["port"], counts(checked)) == (8200, {"one": (3, 3), "two": (2, 4)})
    assert (one["max_ongoing_requests"], two["max_ongoing_requests"]) == (2, 7)
    assert (two["replicas"], two["max_queued_requests"]) == (4, None)

    checked, _ = check(project, text, "--port", "8300", "--max-replicas", "2")
    assert (checked["port"], counts(checked)) == (8300, {"one": (2, 2), "two": (2, 2)})


def test_flags_for_one_app_beat_it_too(project):
    project.write("other/web.py", "from starlette.applications import Starlette as elsewhere")
    text = "apps: [{target: 'web:elsewhere', name: a, route_prefix: /a}]"
    checked, _ = check(project, text, "--name", "b", "--route-prefix", "/b", "--app-dir", "other")
    assert [(app["name"], app["route_prefix"]) for app in checked["apps"]] == [("b", "/b")]


def test_app_dir_beats_it_even_when_it_names_the_current_folder(project):
    project.write("web.py", "from starlette.applications import Starlette as here")
    checked, _ = check(project, "apps: [{target: 'web:here', app_dir: absent}]", "--app-dir", ".")
    assert [app["name"] for app in checked["apps"]] == ["web"]


def test_one_bound_moves_the_other_only_if_they_would_cross(project):
    checked, _ = check(
        project,
        """
        apps:
          - {target: "web:app", name: up, route_prefix: /up, min_replicas: 2}
          - {target: "web:app", name: zero, route_prefix: /zero, min_replicas: 0}
          - {target: serve.yaml, max_replicas: 1}
        """,
    )
    assert counts(checked) == {"up": (2, 2), "zero": (0, 1), "one": (1, 1), "two": (1, 1)}


@pytest.mark.parametrize(
    ("flags", "settings", "wanted"),
    [
        ("", "target: chat", (1, 1, True)),
        ("--max-replicas=4", "target: chat", (1, 4, True)),
        ("--max-replicas=4", "target: chat, replicas: 2", (2, 2, True)),
        ("--max-replicas=4", "target: 'web:app'", (1, 1, False)),
        ("--max-replicas=4", "target: 'web:app', replicas: 6", (4, 4, False)),
        ("--max-replicas=4", "target: 'web:app', max_replicas: 2", (1, 4, True)),
        ("--max-replicas=1", "target: 'web:app', min_replicas: 2, max_replicas: 3", (1, 1, True)),
        ("--replicas=2", "target: 'web:app', max_replicas: 3", (2, 2, False)),
        ("", "target: 'web:app', evictable: true", (1, 1, True)),
    ],
)
def test_what_scales_takes_its_maximum_from_the_flag_and_may_be_evicted(
    project, flags, settings, wanted
):
    checked, _ = check(project, f"apps: [{{{settings}}}]", *flags.split())
    [found] = checked["apps"][0]["deployments"]
    assert (found["min_replicas"], found["max_replicas"], found["evictable"]) == wanted


def test_every_setting_reaches_the_spec(project):
    manifest = read(
        project,
        """
        x-slow: &slow {upscale_delay_s: 1, downscale_delay_s: "2"}
        admin_host: "::1"
        admin_port: 9
        agent_port: 10
        api_key_file: /etc/keys
        allowed_origins: https://ours.test
        log_format: json
        cpus: 2.5
        memory: 6 GiB
        max_wait: 3
        max_body_size: 1.5mb
        access_log: JSON
        apps:
          - <<: *slow
            target: chat
            target_ongoing_requests: 4
            num_gpus: 0.25
            num_cpus: 2
            gpu_memory: 6GB
            pinned: yes
            evictable: no
            max_queued_requests: 0
            request_timeout_s: 5
            retries: 0
            drain_timeout_s: 6
        """,
    )
    assert manifest.settings == {
        "admin_host": "::1",
        "admin_port": 9,
        "agent_port": 10,
        "api_key_file": "/etc/keys",
        "allowed_origins": "https://ours.test",
        "log_format": "json",
        "cpus": 2.5,
        "memory": 6 << 30,
        "max_wait": 3,
        "max_body_size": 1_500_000,
    }
    assert manifest.apps[0].overrides[0].settings == {
        "upscale_delay_s": 1,
        "downscale_delay_s": 2,
        "target_ongoing_requests": 4,
        "num_gpus": 0.25,
        "num_cpus": 2,
        "gpu_memory": 6_000_000_000,
        "pinned": True,
        "evictable": False,
        "max_queued_requests": 0,
        "request_timeout_s": 5,
        "retries": 0,
        "drain_timeout_s": 6,
        "access_log": "json",
    }


def test_settings_survive_a_wrong_guess_at_the_framework(project):
    project.write("site/hidden.py", "from model import app")
    project.write("site/decoy.py", "from web import app  # Not ray.serve.")
    checked, _ = check(
        project,
        """
        apps:
          - {target: "hidden:app", route_prefix: /a, replicas: 2}
          - {target: "decoy:app", route_prefix: /b, num_replicas: 3}
        """,
    )
    assert counts(checked) == {"hidden": (2, 2), "decoy": (3, 3)}
    assert [app["deployments"][0]["framework"] for app in checked["apps"]] == ["ray_serve", "asgi"]


def test_it_is_known_by_its_key_and_beside_a_handler(project):
    project.write("site/machine.json", '{"apps": [{"target": "web:app", "replicas": 2}]}')
    project.write("site/chat/hotdesk.yml", "apps: [{target: ., replicas: 3}]")
    assert counts(check(project, "", target="site/machine.json")[0]) == {"web": (2, 2)}
    assert counts(check(project, "", target="site/chat")[0]) == {"chat": (3, 3)}


def test_one_apps_host_does_not_expose_the_others(project):
    checked, warnings = check(project, "apps: [target: serve.yaml]")
    assert (checked["host"], checked["port"], warnings) == ("0.0.0.0", 8123, "")
    checked, warnings = check(project, "apps:\n- target: chat\n- target: serve.yaml")
    assert (checked["host"], checked["port"]) == ("127.0.0.1", 8123)
    assert "hotdesk.yaml:3: ignoring this target's host, 0.0.0.0" in warnings


def test_what_has_no_effect_gets_a_warning_with_its_line(project):
    _, warnings = check(
        project,
        """
        prot: 1
        apps:
          - target: chat
            max_ongoing_requests: 4
          - target: model:app
            route_prefix: /model
            max_replica: 2
            deployments:
              Model: {gpu_memory: 1GB, pined: true}
        """,
    )
    for said in (
        ":1: ignoring the unknown key 'prot'. Did you mean 'port'?",
        ":3: ignoring max_ongoing_requests for EndpointHandler",
        ":7: ignoring the unknown key 'max_replica'. Did you mean 'max_replicas'?",
        ":9: ignoring the unknown key 'pined'. Did you mean 'pinned'?",
        ":9: ignoring gpu_memory for Model. It has no GPU",
    ):
        assert warnings.count(f"hotdesk.yaml{said}") == 1, warnings


def test_the_example_in_the_docs_is_understood_in_full(project):
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/hotdesk-yaml.md").read_text(), re.S)[1]
    project.write("site/models/whisper/handler.py", HANDLER)
    project.write("site/search/main.py", ASGI)
    project.write(
        "site/images/serve.yaml", "{name: sketch, import_path: 'sketch:app', host: 127.0.0.1}"
    )
    project.write(
        "site/images/sketch.py",
        "from ray import serve\napp = serve.deployment(name='Diffusion')(len).bind()",
    )
    checked, warnings = check(project, example)
    assert counts(checked) == {"whisper": (0, 2), "search": (1, 1), "sketch": (1, 4)}
    assert "hotdesk.yaml" not in warnings


APP = "apps:\n  - target: web:app\n"
MISTAKES = [
    ("", ":1: this holds no settings"),
    ("port: 1\napps:", ":2: there is no app here"),
    ("version: 2\napps: {new: shape}", ":1: this file is of version 2"),
    (TWO_APPS, ":2: this is a Ray Serve config"),
    (APP + "---\nport: 1", ":4: a second document starts here"),
    ("apps: [web:app]", ":1: apps must be a list whose items start like `- target: main:app`"),
    ("apps:\n  - name: a", ":2: this app has no target"),
    ("apps:\n  - target: absent.yaml", ":2: there is no file or folder 'absent.yaml'"),
    ("apps:\n  - target: hotdesk.yaml", ":2: one hotdesk.yaml cannot be the target of another"),
    ("apps:\n  - {target: serve.yaml, name: a}", ":2: /"),
    (APP + "memory: 16", ":3: memory must be a size with its unit"),
    (APP + "memory: 1,5 GB", ":3: memory must be a size with its unit"),
    (APP + "access_log: loud", ":3: access_log must be"),
    (APP + "    app_dir: absent", ":3: there is no folder"),
    (APP + "    route_prefix: web", ":3: route_prefix must be a path that starts with /"),
    (APP + "    num_gpus: 1.5", ":3: num_gpus must be a share of one GPU"),
    (APP + "    replicas: 2\n    max_replicas: 3", ":4: replicas fixes the count"),
    (APP + "    min_replicas: 3\n    max_replicas: 2", ":4: max_replicas must be at least"),
    (APP + "    deployments: [name: app]", ":3: deployments must be a mapping from names"),
    (APP + "    deployments: {ap: {}}", ":3: this app has no deployment 'ap'. Did you mean 'app'"),
    (APP + "    deployments: {Model: {}}", ":3: this app has no deployment 'Model'. It has app"),
    (APP + "    deployments: {wbe/app: {}}", ":3: there is no app 'wbe'. Did you mean 'web'"),
    (APP + "  - target: web:app", ":3: the name 'web' is taken by the app at"),
    (APP + "  - target: chat", ":3: the route_prefix '/' is taken by the app at"),
    ("apps:\n- target: serve.yaml\n  deployments: {Model: {}}", ":3: this target has several apps"),
]


@pytest.mark.parametrize(("text", "said"), MISTAKES, ids=[said for _, said in MISTAKES])
def test_a_mistake_gets_one_error_with_its_line(project, text, said):
    project.write("site/hotdesk.yaml", text)
    result = project.hotdesk("check", "site/hotdesk.yaml")
    assert result.returncode > 0
    assert result.stderr.count(f"site/hotdesk.yaml{said}") == 1, result.stderr
    assert "Traceback" not in result.stderr
