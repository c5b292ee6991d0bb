"""A template preloads the libraries that its first replica imports, where that changes nothing."""

import ast
import os
import signal
import textwrap

import pytest
from harness import wait_for

APP = """
{top}
import os, sys
from ray import serve

@serve.deployment(autoscaling_config={{"min_replicas": {replicas}, "max_replicas": {most}}})
class Model:
    def __init__(self):
        self.found = None
{constructor}
        with open(f"found-{{os.getpid()}}", "w") as file:
            file.write(repr(self.found))

    def __call__(self, request):
        import late
        return {{"pid": os.getpid(), "found": self.found}}

app = Model.bind()
"""

# Every module says where it was imported.
MODULE = """
import os
with open(f"{folder}/{{__name__}}.imports", "a") as file:
    print(os.readlink("/proc/self"), file=file)  # Reading the pid would tie it to its process.
"""


class Run:
    """Serves three replicas, with some installed `libraries` and some modules of the user's."""

    def __init__(
        self,
        project,
        constructor,
        libraries,
        own=None,
        *,
        top="",
        replicas=3,
        most=3,
        flags=(),
        target="main",
    ):
        self.project = project
        project.write("site/library-1.dist-info/METADATA", "")
        for folder, modules in ("site", {"late": "", **libraries}), (".", own or {}):
            for name, code in modules.items():
                project.write(f"{folder}/{name}.py", MODULE.format(folder=project.path) + code)
        body = textwrap.indent(constructor, " " * 8)
        text = APP.format(top=top, replicas=replicas, most=most, constructor=body)
        project.write(f"{target.replace('.', '/')}.py", text)
        env = {"PYTHONPATH": str(project.path / "site")}
        self.server = project.serve(f"{target}:app", *flags, env=env)
        wait_for(lambda: len(self.server.replica_pids()) == replicas)
        self.pids = self.server.replica_pids()

    def importers(self, module):
        path = self.project.path / f"{module}.imports"
        return [int(pid) for pid in path.read_text().split()]

    def found(self):
        """What each replica's constructor left in `self.found`."""
        return [
            ast.literal_eval((self.project.path / f"found-{pid}").read_text()) for pid in self.pids
        ]

    def has_preloaded(self, module):
        """Either the first replica and a template imported it, or every replica did."""
        importers = self.importers(module)
        replicas = [pid for pid in self.pids if pid in importers]
        assert replicas in (self.pids, self.pids[:1])
        return len(replicas) == 1

    def replace_replicas(self):
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: len(set(self.server.replica_pids()) - set(self.pids)) == len(self.pids))
        self.pids = self.server.replica_pids()


@pytest.mark.parametrize("target", ["main", "package.inside.main"])
def test_later_replicas_do_not_import_a_library_again(project, target):
    project.write("package/__init__.py", "")
    run = Run(project, "import library", {"library": "import inner", "inner": ""}, target=target)
    assert run.has_preloaded("library")
    assert run.has_preloaded("inner")
    assert len(run.importers("library")) == 2


@pytest.mark.plain
def test_a_library_that_is_preloaded_counts_once_against_the_budget(project):
    library = {"library": "TABLE = b't' * (100 << 20)"}
    run = Run(project, "import library", library, replicas=6, most=6, flags=("--memory", "500MiB"))
    assert run.has_preloaded("library")


def test_the_user_s_modules_are_imported_in_each_replica_but_their_libraries_are_not(project):
    run = Run(project, "import mine", {"library": ""}, {"mine": "import library"})
    assert run.importers("mine")[0] == run.pids[0]
    assert sorted(run.importers("mine")) == sorted(run.pids)
    assert run.has_preloaded("library")


def test_what_a_library_does_to_the_environment_is_preloaded_with_it(project):
    libraries = {"first": "os.environ['MODE'] = 'set'", "second": "mode = os.environ['MODE']"}
    run = Run(project, "import first, second; self.found = second.mode", libraries)
    assert run.has_preloaded("second")
    assert run.server.get().json()["found"] == "set"


def test_preloading_ends_after_2000_imports(project):
    constructor = """
import before
for _ in range(2000):
    try:
        import missing
    except ImportError:
        pass
import beyond
"""
    run = Run(project, constructor, {"before": "", "beyond": ""})
    assert run.has_preloaded("before")
    assert sorted(run.importers("beyond")) == sorted(run.pids)


SETTINGS = """
import logging, os, warnings
os.environ["MODE"] = {}
os.environ.setdefault("SIZE", "3")
warnings.filterwarnings("ignore", message="noise")
logging.basicConfig(level=logging.INFO)
import mine
"""
SEES_SETTINGS = """
import logging, warnings
logging.basicConfig(level=logging.ERROR)
is_quiet = any(each[1] and each[1].pattern == "noise" for each in warnings.filters)
saw = [os.getenv("MODE"), os.getenv("SIZE"), is_quiet, logging.root.level]
"""


@pytest.mark.parametrize(("value", "imports"), [("'fast'", 1), ("'FAST'.lower()", 2)])
def test_a_library_is_shared_with_the_settings_that_came_before_it(project, value, imports):
    """Literal ones are read from the text, so that the first replica shares it too."""
    constructor = "self.found = [*mine.library.saw, logging.root.level, len(logging.root.handlers)]"
    project.write("mine.py", "import library")
    run = Run(project, constructor, {"library": SEES_SETTINGS}, top=SETTINGS.format(value))
    assert run.found() == [["fast", "3", True, 20, 20, 1]] * 3
    assert len(run.importers("library")) == imports


def test_the_first_replica_shares_a_library_that_follows_paths(project):
    top = """
import os
from pathlib import Path
ROOT = Path(__file__).resolve().parent / "models"
HERE = os.path.dirname(os.path.abspath(__file__))
import library
"""
    assert len(Run(project, "pass", {"library": ""}, top=top).importers("library")) == 1


def test_a_library_that_overrides_a_setting_has_the_last_word(project):
    top = "import os\nos.environ['MODE'] = 'mine'\nimport library"
    library = {"library": "os.environ['MODE'] = 'theirs'"}
    assert (
        Run(project, "self.found = os.getenv('MODE')", library, top=top).found() == ["theirs"] * 3
    )


def test_replicas_that_set_a_variable_differently_each_import_the_library(project):
    constructor = "os.environ['MODE'] = str(os.getpid())\nimport library\nself.found = library.saw"
    run = Run(project, constructor, {"library": "saw = int(os.environ['MODE'])"})
    assert run.found() == run.pids
    assert run.server.deployment()["failed_starts"] == 0


def test_a_module_of_the_user_s_that_has_a_library_s_name_is_not_shared(project):
    project.write("vendor/library.py", "saw = 'vendored'")
    top = "import sys\nsys.path.insert(0, 'vendor')\nimport library, after"
    run = Run(project, "self.found = library.saw", {"library": "", "after": ""}, top=top)
    assert run.found() == ["vendored"] * 3
    assert run.has_preloaded("after")


BEFORE = """
import socket
mode, options = "slow", {}

class Settings: ...

def configure():
    global mode
    mode = "fast"

def patch_all():
    socket.fast = True
"""
PREPARATIONS = {
    "working folder": ("os.chdir('site')", "os.getcwd().endswith('site')"),
    "stub": ("sys.modules['accelerator'] = None", "'accelerator' in sys.modules"),
    "arguments": ("sys.argv.append('-x')", "'-x' in sys.argv"),
    "strict warnings": ("import warnings; warnings.simplefilter('error', BytesWarning)", "True"),
    "patch": ("before.mode = 'fast'", "before.mode == 'fast'"),
    "patch by a library": ("before.patch_all()", "hasattr(before.socket, 'fast')"),
    "patched class": ("before.Settings.fast = True", "hasattr(before.Settings, 'fast')"),
    "call": ("before.configure()", "before.mode == 'fast'"),
    "option": ("before.options['fast'] = True", "bool(before.options)"),
}


@pytest.mark.parametrize(("preparation", "test"), PREPARATIONS.values(), ids=PREPARATIONS)
def test_an_import_that_the_module_prepared_for_is_not_preloaded(project, preparation, test):
    libraries = {"before": BEFORE, "after": f"import before, sys\nsaw = {test}"}
    top = f"import os, sys, before\n{preparation}\nimport after\nos.chdir({str(project.path)!r})"
    run = Run(project, "self.found = after.saw", libraries, top=top)
    assert run.found() == [True] * 3
    assert len(run.importers("before")) == 1
    assert sorted(run.importers("after")) == sorted(run.pids)


@pytest.mark.parametrize("between", ["", "print()"], ids=["leading", "preloaded"])
def test_a_library_s_patch_comes_after_what_the_module_took_first(project, between):
    libraries = {"before": BEFORE, "patcher": "import before\nbefore.options = {'patched': 1}"}
    top = f"from before import options\n{between}\nimport before, patcher"
    run = Run(project, "self.found = options, before.options", libraries, top=top)
    assert run.found() == [({}, {"patched": 1})] * 3


def test_the_libraries_around_one_that_is_tied_to_its_process_are_shared(project):
    libraries = {"inner": "", "after": ""}
    project.write("site/tied.py", "import inner, uuid\nID = uuid.uuid4().hex")
    run = Run(project, "self.found = tied.ID", libraries, top="import tied, after")
    assert len(set(run.found())) == 3
    assert run.has_preloaded("inner")
    assert run.has_preloaded("after")


@pytest.mark.parametrize("code", ["import mine", "import random; random.random()"])
def test_a_library_that_reaches_beyond_itself_is_not_preloaded(project, code):
    run = Run(project, "import library", {"library": code}, {"mine": ""})
    assert set(run.importers("library")) >= set(run.pids)


PREPARE = "open(f'prepared-{os.getpid()}', 'w').close()"  # In a way that no recorder sees.
TROUBLES = {
    "thread": (
        "import threading, time; threading.Thread(target=time.sleep, args=[300], name='t').start()",
        "imports faulty for itself, because that import left the thread 't' running",
    ),
    "error": (
        "open('prepared-' + os.readlink('/proc/self')).close()",
        "the import of faulty raised FileNotFoundError",
    ),
}


@pytest.mark.parametrize(("code", "reason"), TROUBLES.values(), ids=TROUBLES)
def test_a_library_that_cannot_be_preloaded_costs_neither_forks_nor_earlier_ones(
    project, code, reason
):
    run = Run(project, f"{PREPARE}\nimport fine, faulty", {"fine": "", "faulty": code})
    run.server.wait_for_text(reason)
    assert run.server.deployment()["not_forked_because"] is None
    assert run.has_preloaded("fine")
    assert not run.has_preloaded("faulty")


def test_a_library_that_kills_its_template_harms_no_replica(project):
    code = "os.path.exists('prepared-' + os.readlink('/proc/self')) or os._exit(7)"
    run = Run(project, f"{PREPARE}\nimport faulty", {"faulty": code})
    run.server.wait_for_text("a copy of its template exited with status 7")
    assert not run.has_preloaded("faulty")


def test_what_the_first_requests_import_is_preloaded_too(project):
    run = Run(project, "", {}, replicas=1, most=2)
    assert run.server.get().status == 200
    wait_for(lambda: set(run.importers("late")) - set(run.pids))
    importers = run.importers("late")
    run.replace_replicas()
    assert run.server.get().status == 200
    assert run.importers("late") == importers


def test_a_killed_template_preloads_again(project):
    run = Run(project, "import library", {"library": ""})
    os.kill(run.importers("library")[1], signal.SIGKILL)
    run.server.wait_for_log("has lost its template")
    run.replace_replicas()
    wait_for(lambda: set(run.importers("library")[2:]) - set(run.pids))


@pytest.mark.parametrize("options", [{"replicas": 1, "most": 1}, {"flags": ["--no-fork"]}])
def test_nothing_is_preloaded_where_no_replica_could_gain(project, options):
    run = Run(project, "import library", {"library": ""}, **options)
    assert run.server.stop() == 0
    assert sorted(run.importers("library")) == sorted(run.pids)
