"""What the core makes of a spec in which one deployment calls another. The driver is simulated."""

import pytest
from harness import wait_for
from models import Machine, model, write_machine
from simgpu import SimulatedGpus

# It describes itself as two deployments, `app` and `callee`.
CALLER = """
    import dataclasses, json, os
    from hotdesk.frameworks.asgi._loading import AsgiCode
    from starlette.responses import JSONResponse

    describe = AsgiCode.describe

    def describe_two(code):
        described = describe(code)
        (only,) = described.deployments
        described.deployments = [
            dataclasses.replace(only, calls=json.loads(os.environ["CALLS"])),
            dataclasses.replace(only, name="callee"),
        ]
        return described

    AsgiCode.describe = describe_two

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await JSONResponse({})(scope, receive, send)
"""


def caller(project, calls='["callee"]', **settings):
    project.write("caller.py", CALLER)
    return {"target": "caller:app", "app_dir": ".", "env": {"CALLS": calls}, **settings}


def test_a_caller_comes_with_its_callee(project):
    gpus = SimulatedGpus([4096])
    apps = {"a": caller(project, num_gpus=0.5, min_replicas=0), "b": model(500, num_gpus=1)}
    machine = Machine(project, apps, env=gpus.env)
    machine.ask("a")
    wait_for(lambda: machine.events("a/callee starts a replica on GPU 0: a/app calls it"))


def test_a_caller_that_cannot_fit_beside_its_callee_is_an_error_at_start(project):
    target = write_machine(project, {"a": caller(project, num_gpus=0.6)})
    gpus = SimulatedGpus([4096])
    said = project.refuse(target, env=gpus.env)
    assert "for itself and for all that it calls, and there is none left for a/callee" in said


@pytest.mark.parametrize("calls", ['["app"]', '["nobody"]', "[1]"])
def test_a_callee_must_be_a_later_deployment(project, calls):
    target = write_machine(project, {"a": caller(project, calls)})
    assert "a later deployment of the same app" in project.refuse(target)
