"""Apps that come from one module share its libraries, and nothing else."""

import json

import pytest

COUNTED = """
import os, random, library
with open("imports", "a") as file:
    print(os.getpid(), file=file)
"""

BUILDER = """
from ray import serve

built = []

@serve.deployment
class Model:
    def __init__(self, draw):
        self.draw = draw

    def __call__(self, request):
        app = serve.get_replica_context().app_name
        return {"app": app, "built": built, "draw": self.draw, "mode": os.getenv("MODE")}

def build(arguments):
    built.append(arguments["word"])
    return Model.bind(random.random())
"""

ASGI = """
from starlette.responses import PlainTextResponse
a, b = PlainTextResponse("a"), PlainTextResponse("b")
"""

HANDLER = """
class EndpointHandler:
    def __init__(self, path): ...
    def __call__(self, data): return os.getpid()
"""


@pytest.fixture(autouse=True)
def library(project):
    project.write("site/library-1.dist-info/METADATA", "")
    project.write("site/library.py", "with open('library-imports', 'a') as f: f.write('x ')")
    project.env["PYTHONPATH"] = str(project.path / "site")


def count_imports(project, journal="library-imports"):
    return len((project.path / journal).read_text().split())


def write_serve_config(project, module="", **second):
    project.write("main.py", COUNTED + module + BUILDER)
    apps = [
        {
            "name": name,
            "route_prefix": f"/{name}",
            "import_path": "main:build",
            "args": {"word": name},
        }
        for name in "ab"
    ]
    apps[1].update(second)
    project.write("serve.yaml", json.dumps({"applications": apps}))
    return "serve.yaml"


def write_machine(project, *targets):
    apps = [
        {"name": name, "route_prefix": f"/{name}", "target": target}
        for name, target in zip("ab", targets, strict=True)
    ]
    project.write("hotdesk.yaml", json.dumps({"apps": apps}))
    return "hotdesk.yaml"


@pytest.mark.parametrize(("flags", "imports"), [([], 1), (["--no-fork"], 2)])
def test_each_builder_runs_as_if_alone(project, flags, imports):
    server = project.serve(write_serve_config(project), *flags)
    a, b = server.get("/a").json(), server.get("/b").json()
    assert (a["app"], a["built"], b["app"], b["built"]) == ("a", ["a"], "b", ["b"])
    assert a["draw"] != b["draw"]
    assert count_imports(project, "imports") == 2
    assert count_imports(project) == imports


def test_another_environment_gets_an_import_of_its_own(project):
    server = project.serve(write_serve_config(project, runtime_env={"env_vars": {"MODE": "b"}}))
    assert [server.get(f"/{name}").json()["mode"] for name in "ab"] == [None, "b"]
    assert count_imports(project) == 2


def test_a_module_that_fails_is_reported_once_for_an_app(project):
    said = project.refuse(write_serve_config(project, "1 / 0"))
    assert said.count("ZeroDivisionError") == 1
    assert "cannot load " in said


def test_apps_of_one_module_whose_text_hides_its_framework(project):
    project.write(
        "inner.py", "from ray import serve\napp = serve.deployment(lambda _: 'ok').bind()"
    )
    project.write("main.py", "from inner import app")
    server = project.serve(write_machine(project, "main:app", "main:app"))
    assert [server.get(f"/{name}").text for name in "ab"] == ["ok", "ok"]


def test_two_asgi_apps_of_one_module(project):
    project.write("main.py", COUNTED + ASGI)
    server = project.serve(write_machine(project, "main:a", "main:b"), "--cpus", "4")
    assert [server.get(f"/{name}").text for name in "ab"] == ["a", "b"]
    assert count_imports(project) == 1


def test_one_handler_at_two_routes(project):
    project.write("model/handler.py", COUNTED + HANDLER)
    server = project.serve(write_machine(project, "model", "model"))
    assert len({server.post(f"/{name}", {"inputs": ""}).json() for name in "ab"}) == 2
    assert count_imports(project) == 1


@pytest.mark.parametrize(
    ("line", "env", "seen", "imports"),
    [
        ("", {}, "", 1),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '3'", {}, "3", 1),
        ("", {"CUDA_VISIBLE_DEVICES": "MIG-1"}, "", 2),
    ],
)
def test_computed_options_cost_a_second_import_only_if_a_gpu_may_need_hiding(
    project, line, env, seen, imports
):
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    code = """
from ray import serve

@serve.deployment(**{"max_ongoing_requests": 3})
def devices(request):
    return [os.getenv("CUDA_VISIBLE_DEVICES")]

app = devices.bind()
"""
    project.write("main.py", COUNTED + line + code)
    assert project.serve("main:app", env=env).get().json() == [seen]
    assert count_imports(project, "imports") == imports
