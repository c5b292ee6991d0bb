"""hotdesk gives the answers that each framework's own server was recorded giving."""

import functools

import differential
import pytest
from differential.client import Client
from harness import Project, free_port, wait_for

SUITES = {name: differential.load(name) for name in differential.names()}

CASES = [
    pytest.param(name, run, case, id=f"{name}: {case}", marks=pytest.mark.xdist_group(name + run))
    for name, suite in SUITES.items()
    for run in suite.runs
    for case in suite.runs[run].cases
]

# The apps import pandas and the like. Other tests cover the same paths under the sanitizers.
pytestmark = pytest.mark.plain


@pytest.fixture(scope="module")
def answers_of(tmp_path_factory):
    @functools.cache
    def answers(name, run_name):
        suite, port = SUITES[name], free_port()
        run = suite.runs[run_name]
        with Project(tmp_path_factory.mktemp(name)) as project:
            differential.copy_apps(name, project.path)
            address = "--host", "127.0.0.1", "--port", str(port)
            env = {**suite.env_for(run), "PORT": str(port)}
            project.path /= run.folder
            server = project.start(*run.ours, *address, port=port, env=env)
            client = Client(port, server.process, project.path, server.log)
            wait_for(lambda: server.process.poll() is not None or client.answers(run.ready), 300)
            return {case: differential.ask(run.cases[case], client) for case in run.cases}

    return answers


@pytest.mark.parametrize(("name", "run", "case"), CASES)
def test_the_answer_is_the_frameworks(answers_of, name, run, case):
    recorded = differential.read_recording(name)[run][case]
    assert "the case raised" not in str(recorded)
    if difference := SUITES[name].on_purpose.get(case):
        assert difference.answer != recorded, "it is listed as a difference, but is none"
        assert answers_of(name, run)[case] == difference.answer, difference.reason
    else:
        assert answers_of(name, run)[case] == recorded


@pytest.mark.parametrize("name", SUITES)
def test_the_recording_and_the_differences_are_of_these_cases(name):
    runs, recording = SUITES[name].runs, differential.read_recording(name)
    cases = [case for run in runs.values() for case in run.cases]
    assert {run: list(recording[run]) for run in recording} == {
        run: list(runs[run].cases) for run in runs
    }
    assert len(set(cases)) == len(cases)
    assert SUITES[name].on_purpose.keys() <= set(cases)
