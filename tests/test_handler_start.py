"""How a handler.py folder is found, imported and constructed, and how that fails."""

import json

import pytest
from harness import wait_for

ECHO = """
    class EndpointHandler:
        def __init__(self, path): pass
        def __call__(self, data): return data["inputs"]
"""


def test_the_handler_starts_as_in_the_container(project):
    project.write("my model/sibling.py", "WORD = 'found'")
    project.write(
        "my model/handler.py",
        """
        import asyncio, os, sys, threading
        import sibling

        class EndpointHandler:
            def __init__(self, any_name, /):
                self.facts = {
                    "path": any_name,
                    "first on sys.path": sys.path[0],
                    "HF_MODEL_DIR": os.environ["HF_MODEL_DIR"],
                    "cwd": os.getcwd(),
                    "module": __name__,
                    "sibling": asyncio.run(asyncio.sleep(0, sibling.WORD)),
                    "main thread": threading.current_thread() is threading.main_thread(),
                }

            def __call__(self, data):
                return self.facts

        if __name__ == "__main__":
            raise SystemExit("run as a script")
        """,
    )
    folder = str(project.path / "my model")
    server = project.serve("my model/")
    assert server.post("/", {"inputs": 1}).json() == {
        "path": folder,
        "first on sys.path": folder,
        "HF_MODEL_DIR": folder,
        "cwd": str(project.path),
        "module": "handler.EndpointHandler",
        "sibling": "found",
        "main thread": True,
    }
    assert server.status()["apps"][0]["name"] == "my model"


def test_the_port_opens_after_the_constructor(project):
    project.write(
        "handler.py",
        """
        import os, time

        class EndpointHandler:
            def __init__(self, path):
                open("loading", "w").close()
                while not os.path.exists("loaded"):
                    time.sleep(0.005)

            def __call__(self, data): pass
        """,
    )
    server = project.start(".")
    wait_for((project.path / "loading").exists)
    with pytest.raises(ConnectionRefusedError):
        server.get("/health")
    project.write("loaded", "")
    server.wait_until_ready()


def test_name_and_route_prefix(project):
    project.write("handler.py", ECHO)
    server = project.serve("handler.py", "--name", "echo", "--route-prefix", "/v1")
    assert server.status()["apps"][0]["name"] == "echo"
    for path in "/v1", "/v1/", "/v1/predict":
        assert server.post(path, {"inputs": 1}).json() == 1
    for path in "/v1", "/v1/", "/v1/health":
        assert server.get(path).text == "Ok"
    assert server.post("/predict", {"inputs": 1}).status == 404


@pytest.mark.parametrize(
    ("file_name", "class_name", "env"),
    [
        ("pipeline.py", "PreTrainedPipeline", {}),
        ("other.py", "EndpointHandler", {"HF_DEFAULT_PIPELINE_NAME": "other.py"}),
    ],
)
def test_other_file_names(project, file_name, class_name, env):
    project.write(file_name, ECHO.replace("EndpointHandler", class_name))
    assert project.serve(".", env=env).post("/", {"inputs": 1}).json() == 1


@pytest.mark.parametrize(
    ("file_name", "content", "complaint"),
    [
        ("notes.txt", "", "there is no handler.py in"),
        ("config.json", "{}", "Name its task"),
        ("handler.py", "class Handler: pass", "has no class EndpointHandler"),
        ("handler.py", "\n\nx = (", 'handler.py", line 1'),
        ("handler.py", "import absent_module", "No module named 'absent_module'"),
        ("handler.py", ECHO.replace("pass", "1 / 0"), "line 2, in __init__"),
        ("handler.py", ECHO.replace("self, path", "self"), "__init__(self, path)"),
        ("handler.py", ECHO.replace("__call__", "predict"), "cannot be called"),
        ("handler.py", ECHO.replace("def __call__", "async def __call__"), "is async"),
        ("handler.py", ECHO.replace("return", "yield"), "or a generator"),
    ],
)
def test_a_broken_folder_gets_one_message(project, file_name, content, complaint):
    project.write(file_name, content)
    said = project.refuse(".")
    assert said.count(complaint) == 1
    assert "frameworks/huggingface" not in said


def test_settings_that_would_be_ignored_are_refused(project):
    project.write("handler.py", ECHO)
    assert "takes no arguments" in project.refuse(".", "size=large")
    assert "Vertex AI" in project.refuse(".", env={"AIP_MODE": "PREDICTION"})


def test_a_package_of_the_container_is_named_when_missing(project):
    # None in sys.modules makes an import fail as if the package were not installed.
    hide = "\n    import sys; sys.modules.update(PIL=None, sklearn=None, numpy=None)"
    project.write("handler.py", hide + "; import sklearn")
    assert " scikit-learn\n" in project.refuse(".")

    project.write("handler.py", hide + ECHO)
    server = project.serve(".")
    assert server.post("/", {"inputs": 1}).json() == 1
    reply = server.post("/", b"", {"Content-Type": "image/png"})
    assert reply.status == 400 and "pillow" in reply.json()["error"]


def test_a_missing_requirement_stops_the_start(project):
    project.write("handler.py", ECHO)
    listed = project.write("requirements.txt", "pytest==0.1\nabsent-package")
    said = project.refuse(".")
    assert f"{listed} asks for absent-package" in said

    project.write("requirements.txt", "pytest==0.1")
    assert project.refuse(".").count("requirements.txt:1 asks for pytest==0.1") == 1


def test_a_handler_has_one_replica_until_the_user_allows_more(project):
    def counts(*arguments):
        (app,) = json.loads(project.hotdesk("check", *arguments, "--json").stdout)["apps"]
        return app["deployments"][0]["min_replicas"], app["deployments"][0]["max_replicas"]

    project.write("model/handler.py", ECHO)
    project.write("more.yaml", "apps: [{target: model, max_replicas: 3}]")
    assert counts("model") == (1, 1)
    assert counts("model", "--max-replicas", "4") == (1, 4)
    assert counts("more.yaml") == (1, 3)
