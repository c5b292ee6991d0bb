"""A template learns the libraries that its first replica imports, where that changes nothing."""

import os
import signal
import textwrap

import pytest
from harness import wait_for

APP = """
import os, sys
from ray import serve

@serve.deployment(autoscaling_config={{"min_replicas": {replicas}, "max_replicas": {most}}})
class Model:
    def __init__(self):
        self.found = None
{constructor}

    def __call__(self, request):
        import late
        return {{"pid": os.getpid(), "found": self.found}}

app = Model.bind()
"""

# Every module says where it was imported.
MODULE = """
import os
with open(f"{folder}/{{__name__}}.imports", "a") as file:
    print(os.getpid(), file=file)
"""


class Run:
    """Serves three replicas, with some installed `libraries` and some modules of the user's."""

    def __init__(self, project, constructor, libraries, own=None, *, replicas=3, most=3, flags=()):
        self.project = project
        project.write("site/library-1.dist-info/METADATA", "")
        for folder, modules in ("site", {"late": "", **libraries}), (".", own or {}):
            for name, code in modules.items():
                project.write(f"{folder}/{name}.py", MODULE.format(folder=project.path) + code)
        body = textwrap.indent(constructor, " " * 8)
        project.write("main.py", APP.format(replicas=replicas, most=most, constructor=body))
        env = {"PYTHONPATH": str(project.path / "site")}
        self.server = project.serve("main:app", *flags, env=env)
        wait_for(lambda: len(self.server.replica_pids()) == replicas)
        self.pids = self.server.replica_pids()

    def importers(self, module):
        path = self.project.path / f"{module}.imports"
        return [int(pid) for pid in path.read_text().split()]

    def has_learnt(self, module):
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


def test_later_replicas_do_not_import_a_library_again(project):
    run = Run(project, "import library", {"library": "import inner", "inner": ""})
    assert run.has_learnt("library")
    assert run.has_learnt("inner")
    assert len(run.importers("library")) == 2


@pytest.mark.plain
def test_a_library_that_is_learnt_counts_once_against_the_budget(project):
    library = {"library": "TABLE = b't' * (100 << 20)"}
    run = Run(project, "import library", library, replicas=6, most=6, flags=("--memory", "500MiB"))
    assert run.has_learnt("library")


def test_the_user_s_modules_are_imported_in_each_replica_but_their_libraries_are_not(project):
    run = Run(project, "import mine", {"library": ""}, {"mine": "import library"})
    assert run.importers("mine")[0] == run.pids[0]
    assert sorted(run.importers("mine")) == sorted(run.pids)
    assert run.has_learnt("library")


def test_what_a_library_does_to_the_environment_is_learnt_with_it(project):
    libraries = {"first": "os.environ['MODE'] = 'set'", "second": "mode = os.environ['MODE']"}
    run = Run(project, "import first, second; self.found = second.mode", libraries)
    assert run.has_learnt("second")
    assert run.server.get().json()["found"] == "set"


def test_learning_ends_after_2000_imports(project):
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
    assert run.has_learnt("before")
    assert sorted(run.importers("beyond")) == sorted(run.pids)


PREPARATIONS = {
    "environment": "os.environ['MODE'] = 'fast'",
    "path": "sys.path.append('elsewhere')",
    "working folder": "os.chdir('site')",
    "stub": "sys.modules['accelerator'] = None",
    "by the user's module": "import mine",
}


@pytest.mark.parametrize("preparation", PREPARATIONS.values(), ids=PREPARATIONS)
def test_an_import_that_the_constructor_prepared_for_is_not_learnt(project, preparation):
    libraries, own = {"before": "", "after": ""}, {"mine": "os.environ['MODE'] = 'fast'"}
    run = Run(project, f"import before\n{preparation}\nimport after", libraries, own)
    assert run.has_learnt("before")
    assert sorted(run.importers("after")) == sorted(run.pids)


@pytest.mark.parametrize("code", ["import mine", "import random; random.random()"])
def test_a_library_that_reaches_beyond_itself_is_not_learnt(project, code):
    run = Run(project, "import library", {"library": code}, {"mine": ""})
    assert sorted(run.importers("library")) == sorted(run.pids)


TROUBLES = {
    "thread": (
        "import threading, time; threading.Thread(target=time.sleep, args=[300], name='t').start()",
        "the import of culprit left the thread 't' running",
    ),
    "error": ("import sys; sys.prepared", "the import of culprit raised AttributeError"),
}


@pytest.mark.parametrize(("code", "reason"), TROUBLES.values(), ids=TROUBLES)
def test_a_library_that_cannot_be_learnt_costs_neither_forks_nor_earlier_ones(
    project, code, reason
):
    run = Run(project, "sys.prepared = 1\nimport fine, culprit", {"fine": "", "culprit": code})
    run.server.wait_for_text(reason)
    assert run.server.deployment()["not_forked_because"] is None
    assert run.has_learnt("fine")
    assert not run.has_learnt("culprit")


def test_a_library_that_kills_the_copy_harms_no_replica(project):
    code = "import sys; hasattr(sys, 'prepared') or os._exit(7)"
    run = Run(project, "sys.prepared = 1\nimport culprit", {"culprit": code})
    run.server.wait_for_text("a copy of its template exited with status 7")
    assert not run.has_learnt("culprit")


def test_what_the_first_requests_import_is_learnt_too(project):
    run = Run(project, "", {}, replicas=1, most=2)
    assert run.server.get().status == 200
    wait_for(lambda: set(run.importers("late")) - set(run.pids))
    importers = run.importers("late")
    run.replace_replicas()
    assert run.server.get().status == 200
    assert run.importers("late") == importers


def test_a_killed_copy_learns_again(project):
    run = Run(project, "import library", {"library": ""})
    os.kill(run.importers("library")[1], signal.SIGKILL)
    run.server.wait_for_log("has lost its template")
    run.replace_replicas()
    wait_for(lambda: set(run.importers("library")[2:]) - set(run.pids))


@pytest.mark.parametrize("options", [{"replicas": 1, "most": 1}, {"flags": ["--no-fork"]}])
def test_nothing_is_learnt_where_no_replica_could_gain(project, options):
    run = Run(project, "import library", {"library": ""}, **options)
    assert run.server.stop() == 0
    assert sorted(run.importers("library")) == sorted(run.pids)
