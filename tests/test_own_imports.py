"""Each replica runs the user's import for itself, and no import is run or ended in vain."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from harness import PATIENCE_S, wait_for
from updating import begin, fail_to_deploy, traffic, write_app

# The folder stands for whatever an import makes and its exit handler removes.
JOURNAL = """
import atexit, os

def note(event):
    with open("journal", "a") as file:
        print(event, file=file)

def clean_up():
    import time
    time.sleep(0.3)
    os.rmdir("only-one")
    note("exited")

os.mkdir("only-one")
note("imported")
atexit.register(clean_up)
"""

SERVE = """
from ray import serve

@serve.deployment({})
def model(request):
    return os.getenv("MODE", "plain")

app = model.bind()
"""

ASGI = """
from starlette.responses import PlainTextResponse
app = PlainTextResponse("plain")
"""


def journal(project):
    return (project.path / "journal").read_text().split()


def test_one_replica_is_one_import(project):
    project.write("main.py", JOURNAL + ASGI)
    assert project.serve("main:app").stop() == 0
    assert journal(project) == ["imported", "exited"]


def test_the_replicas_that_a_file_asks_for_are_as_many_imports(project):
    project.write("main.py", MAKES_AN_ID + ASGI)
    project.write("hotdesk.yaml", "{cpus: 4, apps: [{target: 'main:app', replicas: 2}]}")
    project.serve("hotdesk.yaml")
    assert len(list(project.path.glob("id-*"))) == 2


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ("ray_actor_options={'runtime_env': {'env_vars': {'MODE': 'set'}}}", "set"),
        ("autoscaling_config={'min_replicas': 0, 'max_replicas': 1}", "plain"),
    ],
    ids=["wrong guess", "no minimum"],
)
def test_an_import_that_cannot_serve_has_exited_before_the_next(project, options, answer):
    project.write("main.py", JOURNAL + SERVE.format(options))
    server = project.serve("main:app")
    wait_for(lambda: "exited" in journal(project))
    assert server.get().text == answer
    assert journal(project) == ["imported", "exited", "imported"]
    assert server.deployment()["failed_starts"] == 0


@pytest.mark.parametrize(("rest", "status"), [(ASGI, 0), ("1 / 0", 1)], ids=["sound", "failing"])
def test_check_runs_the_exit_handlers(project, rest, status):
    project.write("main.py", JOURNAL + rest)
    assert project.hotdesk("check", "main:app").returncode == status
    assert journal(project) == ["imported", "exited"]


def test_an_installed_app_is_the_user_s_code(project):
    project.write("site/shop-1.dist-info/METADATA", "")
    project.write("site/shop/__init__.py", "with open('journal', 'a') as f: f.write('imported ')")
    project.write("site/shop/main.py", ASGI)
    project.serve("shop.main:app", "--replicas", "2", env={"PYTHONPATH": "site"})
    assert journal(project) == ["imported"] * 2


def test_a_library_s_failure_is_reported_from_its_only_import(project):
    project.write("site/library-1.dist-info/METADATA", "")
    project.write("site/library.py", "with open('journal', 'a') as f: f.write('imported ')\n1 / 0")
    project.write("main.py", "import library")
    said = project.refuse("main:app", env={"PYTHONPATH": "site"})
    assert ('main.py", line 1' in said, "ZeroDivisionError" in said) == (True, True)
    assert journal(project) == ["imported"]


def test_a_later_replica_imports_modules_that_have_been_deleted(project):
    project.write("texts/__init__.py", "")
    project.write("texts/greeting.py", ASGI)
    project.write("main.py", "from texts.greeting import app")
    server = project.serve("main:app")
    shutil.rmtree(project.path / "texts")
    (project.path / "main.py").unlink()
    [first] = server.replica_pids()
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: server.replica_pids() not in ([], [first]))
    assert server.get().text == "plain"


def test_a_deploy_restarts_an_app_only_for_the_packages_that_it_imports(project):
    site = project.path / "site"
    project.write("site/library-1.dist-info/METADATA", "")
    project.write("site/library.py", "")
    project.write("main.py", "import library" + ASGI)
    server = project.serve("main:app", env={"PYTHONPATH": str(site)})
    before = server.replica_pids()
    project.write("site/other-1.dist-info/METADATA", "")
    assert project.hotdesk("deploy", "main:app").returncode == 0
    assert server.replica_pids() == before
    (site / "library-1.dist-info").rename(site / "library-2.dist-info")
    assert project.hotdesk("deploy", "main:app").returncode == 0
    wait_for(lambda: server.replica_pids() not in ([], before))


@pytest.mark.plain
def test_a_large_constructor_does_not_cost_its_state_for_an_import_that_fails(project):
    write_app(project, 1, constructor="self.weights = b'w' * (200 << 20)")
    server = project.serve("model:app", "--memory", "400MiB")
    before = server.get().json()
    write_app(project, 2, at_import="1 / 0")
    assert "ZeroDivisionError" in fail_to_deploy(project, "model:app")
    assert server.get().json() == before


@pytest.mark.plain
def test_an_import_goes_on_when_a_shortage_of_memory_drops_templates(project):
    write_app(project, 1)
    server = project.serve("model:app", "--memory", "300MiB")
    swells = """
weights = b"w" * (400 << 20)
while not Path("go").exists():
    time.sleep(0.005)
del weights
"""
    write_app(project, 2, at_import=swells)
    update = begin(project, "deploy", "model:app")
    with traffic(server):  # An idle server does not measure its memory.
        server.wait_for_text("templates with no replica are dropped")
    project.write("go", "")
    update.communicate(timeout=PATIENCE_S)
    assert server.get().json()["version"] == 2


def test_an_import_that_hangs_is_ended(project):
    project.write("main.py", "import time; time.sleep(300)")
    assert "--hang-timeout" in project.refuse("main:app", "--hang-timeout", "1")


NOTES_ITS_FOLDER = """
import json, os, tempfile

os.makedirs(os.path.join(tempfile.gettempdir(), "read-only", "inner"), exist_ok=True)
os.chmod(os.path.join(tempfile.gettempdir(), "read-only"), 0o500)
with open(f"folder-{os.getpid()}", "w") as file:
    json.dump([tempfile.gettempdir(), os.environ["TMPDIR"]], file)
"""

HANDLER = """
class EndpointHandler:
    def __init__(self, path): ...
    def __call__(self, data): ...
"""


def temp_folders(project, server):
    found = {}
    for pid in server.replica_pids():
        from_python, from_variable = json.loads((project.path / f"folder-{pid}").read_text())
        assert from_python == from_variable
        found[pid] = Path(from_python)
    return found


def test_each_replica_of_a_handler_has_a_temporary_folder_for_as_long_as_it_lives(project):
    parent = project.write("tmp/kept", "").parent
    project.write("model/handler.py", NOTES_ITS_FOLDER + HANDLER)
    server = project.serve("model", "--replicas", "2", env={"TMPDIR": str(parent)})
    (killed, first), (_, second) = temp_folders(project, server).items()
    assert first != second
    assert first.parent == second.parent == parent

    (first / "link").symlink_to(parent)
    os.kill(killed, signal.SIGKILL)
    wait_for(lambda: not first.exists())
    assert second.exists()
    server.stop(signal.SIGKILL)
    wait_for(lambda: os.listdir(parent) == ["kept"])


def test_the_workers_of_an_asgi_app_share_the_server_s_temporary_folder(project):
    parent = project.write("tmp/kept", "").parent
    project.write("main.py", NOTES_ITS_FOLDER + ASGI)
    server = project.serve("main:app", "--replicas", "2", env={"TMPDIR": str(parent)})
    assert list(temp_folders(project, server).values()) == [parent] * 2


MAKES_AN_ID = "import os, uuid\nopen(f'id-{os.getpid()}', 'w').write(uuid.uuid4().hex)\n"

BENTO = """
import bentoml

@bentoml.service(workers=2)
class Model:
    @bentoml.api
    def ask(self) -> int: ...
"""

SCRIPT = """
import mine
from ray import serve

@serve.deployment(num_replicas=2)
def model(request):
    return mine.__name__

serve.run(model.bind(), blocking=True)
"""


@pytest.mark.plain
@pytest.mark.parametrize(
    ("files", "target", "imports"),
    [
        ({"service.py": MAKES_AN_ID + BENTO}, "service:Model", 2),
        ({"mine.py": MAKES_AN_ID, "script.py": SCRIPT}, "script.py", 3),  # One is the script's.
    ],
    ids=["bentoml", "script"],
)
def test_replicas_of_other_targets_fork_before_the_user_s_modules(project, files, target, imports):
    for name, text in files.items():
        project.write(name, text)
    server = project.serve(target, "--cpus", "4")
    wait_for(lambda: len(server.replica_pids()) == 2)
    assert len({(project.path / f"id-{pid}").read_text() for pid in server.replica_pids()}) == 2
    assert len(list(project.path.glob("id-*"))) == imports
    assert server.deployment()["template_pids"]
    assert "for itself" not in server.log()
