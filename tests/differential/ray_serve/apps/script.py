"""Goes through the API that scripts use, and then serves what it has found."""

import dataclasses
import os
import urllib.error
import urllib.request

import pydantic
import ray
from fastapi import FastAPI
from probes import attempt
from ray import serve

PORT = int(os.environ["PORT"])
SETTINGS = {"set": "at import"}

found = {}
small = serve.deployment(ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.1)
api = FastAPI()


class Question(pydantic.BaseModel):
    text: str


@dataclasses.dataclass
class Parcel:
    content: str


class Declined(Exception):
    pass


@small
class Echo:
    def __init__(self, prefix="", helper=None):
        if prefix is None:
            raise ValueError("no prefix")
        self.prefix, self.helper, self.config = prefix, helper, None

    def reconfigure(self, config):
        self.config = config

    def __call__(self, _=None):
        return self.prefix

    def state(self):
        return [SETTINGS, self.config]

    def wrap(self, parcel):
        return Parcel(f"[{parcel.content}]")

    def decline(self):
        raise Declined("no")

    def count(self, limit):
        yield from range(limit)

    async def ask_helper(self):
        return await self.helper.remote()


@small
@serve.ingress(api)
class Report:
    def __init__(self, found):
        self.found = found

    @api.get("/found")
    def look_up(self, case: str):
        return [self.found[case]]

    @api.post("/shout")
    def shout(self, question: Question) -> Question:
        return Question(text=question.text.upper())


def get(path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{PORT}{path}", timeout=60) as reply:
            return [reply.status, reply.read().decode()]
    except urllib.error.HTTPError as error:
        return [error.code]
    except OSError:
        return "closed"


def describe(name):
    app = serve.status().applications[name]
    deployments = {
        name: [each.status, each.replica_states] for name, each in app.deployments.items()
    }
    return [app.status, app.status == "RUNNING", deployments]


def before_starting():
    changed = Echo.options(name="Other", num_replicas=2)
    found["options"] = [Echo.name, Echo.num_replicas, changed.name, changed.num_replicas]
    found["defaults"] = [Echo.max_ongoing_requests, Echo.max_queued_requests, Echo.user_config]
    found["func_or_class"] = Echo.func_or_class("plain")()
    found["calling a deployment"] = attempt(Echo)
    found["bad options"] = [
        "raised" in str(attempt(Echo.options, **options))
        for options in (
            {"num_replicas": 0},
            {"num_replicas": 2, "autoscaling_config": {"max_replicas": 3}},
            {"ray_actor_options": {"max_restarts": 1}},
            {"colour": "red"},
        )
    ]
    found["context outside a replica"] = attempt(serve.get_replica_context)
    found["before ray.init"] = ray.is_initialized()


def deploying():
    serve.start(http_options={"port": PORT})
    serve.start(http_options={"port": 1})
    found["after serve.start"] = [ray.is_initialized(), list(serve.status().applications)]

    SETTINGS["set"] = "at run time"
    helper = Echo.options(name="Helper").bind("helper")
    handle = serve.run(
        Echo.options(user_config={"level": 1}).bind("first", helper), route_prefix="/echo"
    )
    found["serve.run"] = [handle.remote().result(), get("/echo"), get("/")]
    found["globals travel"] = handle.state.remote().result()
    found["classes travel"] = handle.wrap.remote(Parcel("x")).result() == Parcel("[x]")
    found["errors travel"] = attempt(handle.decline.remote().result)
    found["a graph from a script"] = handle.ask_helper.remote().result()
    found["a stream in a script"] = list(handle.options(stream=True).count.remote(3))
    found["ray.get of a response"] = attempt(ray.get, handle.remote())
    found["handles by name"] = [
        serve.get_app_handle("default").remote().result(),
        serve.get_deployment_handle("Helper", "default").remote().result(),
    ]
    found["handles to nothing"] = [
        attempt(serve.get_app_handle, "absent"),
        attempt(serve.get_deployment_handle, "Helper"),
    ]
    found["status of a running app"] = describe("default")
    found["a taken prefix"] = "raised" in attempt(
        serve.run, Echo.bind(), name="rival", route_prefix="/echo"
    )
    found["a bad prefix"] = attempt(serve.run, Echo.bind(), name="bad", route_prefix="echo/")
    found["not an app"] = attempt(serve.run, "text")

    serve.run(Echo.bind("second"), route_prefix="/moved")
    found["the same name replaces"] = [get("/moved"), get("/echo"), handle.remote().result()]
    serve.delete("default")
    found["serve.delete"] = [get("/moved"), "default" in serve.status().applications]
    found["deleting nothing"] = attempt(serve.delete, "absent")


def failing():
    broken = Echo.options(max_constructor_retry_count=1).bind(None)
    found["a constructor fails"] = attempt(serve.run, broken, name="broken", route_prefix="/b")
    app = serve.status().applications["broken"]
    found["status of a failed app"] = [app.status, "no prefix" in str(app)]


def starting_again():
    serve.shutdown()
    found["serve.shutdown"] = get("/-/healthz")
    serve.start(http_options={"port": PORT})
    found["starting again"] = list(serve.status().applications)
    hidden, shown = serve.run_many(
        [
            serve.RunTarget(Echo.bind("hidden"), name="hidden", route_prefix=None),
            serve.RunTarget(Echo.bind("shown"), name="shown", route_prefix="/shown"),
        ]
    )
    found["run_many"] = [hidden.remote().result(), shown.remote().result(), get("/-/routes")]


if __name__ == "__main__":
    before_starting()
    ray.init(ignore_reinit_error=True, include_dashboard=False, num_cpus=2)
    deploying()
    failing()
    starting_again()
    serve.run(Report.bind(found), name="report", blocking=True)
