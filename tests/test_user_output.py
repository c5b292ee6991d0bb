"""What users' code prints and logs: each line says which replica and which request it is from."""

import json
import re

import pytest
from harness import Project, wait_for

pytestmark = pytest.mark.xdist_group("user_output")

APP = """
import asyncio, logging, sys, threading
from concurrent.futures import ThreadPoolExecutor
from fastapi import FastAPI, Request
from hotdesk.worker import requests
from ray import serve

logging.basicConfig(level=logging.INFO, format="%(message)s")
print("importing")
api, pool, released = FastAPI(), ThreadPoolExecutor(1), threading.Event()

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Inner:
    def __call__(self):
        print("in the callee")
        return requests.current_header(b"traceparent").decode()

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Middle:
    def __init__(self, inner):
        self.inner = inner

    async def __call__(self):
        return await self.inner.remote()

@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class Talker:
    def __init__(self, middle):
        print("constructing")
        self.middle = middle

    @api.get("/ways")
    async def ways(self):
        print("by", "print")
        sys.stderr.buffer.write(b"by bytes\\n")
        logging.getLogger("mine").warning("by logging")
        logging.getLogger("ray.serve").info("by ray")
        await asyncio.to_thread(print, "by to_thread")
        await asyncio.get_running_loop().run_in_executor(None, print, "by executor")
        pool.submit(print, "by pool").result()
        thread = threading.Thread(target=print, args=["by thread"], kwargs={"end": ""})
        thread.start()
        thread.join()
        print()

    @api.get("/def")
    def plain(self):
        print("by def")

    @api.get("/json")
    async def its_own(self):
        print('{"event": "scored", "score": 0.5}')

    @api.get("/fail")
    async def fail(self):
        raise ValueError("went wrong")

    @api.get("/overlap")
    async def overlap(self, request: Request):
        for _ in range(20):
            print("overlap", end=" ")
            print(request.headers["x-request-id"])
            await asyncio.sleep(0.001)

    @api.get("/background")
    async def background(self):
        threading.Thread(target=lambda: released.wait() and print("afterwards")).start()

    @api.get("/release")
    async def release(self):
        released.set()

    @api.get("/trace")
    async def trace(self):
        return await self.middle.remote()

app = Talker.bind(Middle.bind(Inner.bind()))
"""

WAYS = "print", "bytes", "logging", "to_thread", "executor", "pool", "thread"
TALKER = r"\[default/Talker replica \d+"


def serving(tmp_path_factory, *flags):
    with Project(tmp_path_factory.mktemp("output")) as project:
        project.write("main.py", APP)
        yield project.serve("main:app", *flags)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    yield from serving(tmp_path_factory)


@pytest.fixture(scope="module")
def as_json(tmp_path_factory):
    yield from serving(tmp_path_factory, "--log-format", "json")


def ask(server, path, request_id):
    return server.get(path, {"X-Request-ID": request_id})


def has_line(server, pattern):
    return re.search(f"^{pattern}$", server.log(), re.M)


def records(server):
    return [json.loads(line) for line in server.log().split("\n")[:-1]]


def test_every_way_of_writing_is_signed(text):
    ask(text, "/ways", "r1")
    ask(text, "/def", "r1")
    for way in *WAYS, "def":
        assert has_line(text, rf"{TALKER} r1\] by {way}"), way
    assert has_line(text, r"INFO [-\d :,]+ default_Talker \d+ r1 -- by ray")
    assert has_line(text, rf"{TALKER}\] constructing")
    assert has_line(text, "importing")


def test_each_line_of_a_traceback_is_signed(text):
    assert ask(text, "/fail", "r2").status == 500
    wait_for(lambda: has_line(text, rf"{TALKER} r2\] ValueError: went wrong"))
    assert has_line(text, rf'{TALKER} r2\]   File ".*main.py", line \d+, in fail')


def test_requests_that_overlap_keep_their_own_lines(text):
    ids = [f"o{number}" for number in range(4)]
    for reply in [text.later("GET", "/overlap", None, {"X-Request-ID": each}) for each in ids]:
        reply.result()
    assert len(re.findall(r" (o\d)\] overlap \1\n", text.log())) == 80


def test_a_thread_that_outlives_its_request_no_longer_names_it(text):
    ask(text, "/background", "r3")
    ask(text, "/release", "r4")
    wait_for(lambda: has_line(text, rf"{TALKER}\] afterwards"))


def test_a_user_s_own_json_stays_json(text):
    ask(text, "/json", 'r"5')
    record = json.loads(has_line(text, '{"event".*')[0])
    assert (record["score"], record["deployment"], record["request_id"]) == (0.5, "Talker", 'r"5')


def test_traceparent_and_the_request_s_id_pass_through_handles(text):
    parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    assert text.get("/trace", {"traceparent": parent, "X-Request-ID": "r6"}).json() == parent
    assert has_line(text, r"\[default/Inner replica \d+ r6\] in the callee")


def test_with_json_every_line_is_an_object(as_json):
    for path in "/ways", "/json", "/fail":
        ask(as_json, path, "j1")
    wait_for(lambda: '"status":500' in as_json.log() and "went wrong" in as_json.log())
    all_records = records(as_json)
    assert all(re.fullmatch(r"[-\d]{10}T[:\d]{8}\.\d{3}Z", each["time"]) for each in all_records)

    theirs = [each for each in all_records if each.get("request_id") == "j1" and "replica" in each]
    by_message = {each.get("message"): each for each in theirs}
    assert {f"by {way}" for way in (*WAYS, "ray")} <= set(by_message)
    assert {(each["app"], each["deployment"]) for each in theirs} == {("default", "Talker")}
    assert by_message["by logging"].items() >= {"level": "warning", "logger": "mine"}.items()
    assert by_message["by print"]["stream"] == "stdout"
    assert by_message[None]["score"] == 0.5
    [failure] = [each["message"] for each in theirs if each.get("level") == "error"]
    assert "Traceback" in failure and failure.endswith("ValueError: went wrong")
    assert any(each.get("message", "").startswith("ready at") for each in all_records)


def test_with_json_a_failure_to_start_is_an_object_too(project):
    project.write("main.py", r"raise ValueError('a \" b \x1b')")
    log = project.refuse("main:app", "--log-format=json")
    last = [json.loads(line) for line in log.splitlines()][-1]
    assert last["level"] == "error" and last["message"].endswith('ValueError: a " b ?')


@pytest.mark.parametrize("flags", [[], ["--log-format=text"]], ids=["file", "flag"])
def test_the_format_can_be_set_in_a_file_and_the_flag_beats_it(project, flags):
    project.write("main.py", "print('importing')\nasync def app(scope, receive, send): ...")
    project.write("hotdesk.yaml", "log_format: json\napps: [{target: 'main:app'}]")
    server = project.serve("hotdesk.yaml", *flags)
    wait_for(lambda: "ready at" in server.log())
    if flags:
        assert has_line(server, "importing") and has_line(server, "hotdesk: ready at .*")
    else:
        assert "importing" in [each["message"] for each in records(server)]


def test_an_unknown_format_is_refused(project):
    result = project.hotdesk("run", "main:app", "--log-format", "xml")
    assert result.returncode == 2 and 'takes text or json, not "xml"' in result.stderr


def test_a_handler_s_lines_are_signed_with_several_replicas_in_a_process(project):
    project.write(
        "handler.py",
        """
        class EndpointHandler:
            def __init__(self, path):
                print("loaded")

            def __call__(self, data):
                print("scoring")
        """,
    )
    server = project.serve(".", "--replicas", "2", "--replicas-per-process", "2")
    server.post("/", {"inputs": 1}, {"X-Request-ID": "h1"})
    assert re.findall(r"/EndpointHandler replica (\d)\] loaded", server.log()) == ["1", "2"]
    assert has_line(server, r"\[.*/EndpointHandler replica [12] h1\] scoring")
