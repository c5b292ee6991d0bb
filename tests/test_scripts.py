"""Serve scripts as targets. tests/differential has what they share with Ray 2.54."""

import json
import os
import signal
import subprocess
import textwrap

import pytest
from harness import HOTDESK, PATIENCE_S, free_port, wait_for
from simgpu import SimulatedGpus

ANY_PORT = "--port", "0", "--admin-port", "0"

MODEL = """
import os, pathlib, sys, time
import ray
from ray import serve

@serve.deployment
class Model:
    def __init__(self, answer="hello"):
        self.answer = answer

    def __call__(self, request=None):
        if request and request.query_params:
            pathlib.Path("began").touch()
            while not pathlib.Path("go on").exists():
                time.sleep(0.01)
        return self.answer
"""


def write_script(project, *lines):
    project.write("main.py", MODEL + "\n".join(lines))


def serve_script(project, *lines, **options):
    write_script(project, *lines)
    server = project.start("main.py", **options)
    server.wait_until_ready()
    return server


def test_arguments_streams_and_status_are_the_scripts(project):
    project.write("tools/helper.py", "NAME = 'beside the script'")
    project.write(
        "tools/main.py",
        """
        import helper, sys
        print(__name__, sys.argv, helper.NAME, input())
        sys.exit(7)
        """,
    )
    words = "--cpus 1 tools/main.py a --port 1 -x --name n --help -- --port 2"
    done = subprocess.run(
        [HOTDESK, "run", *words.split()],
        cwd=project.path,
        env=project.env,
        input="typed\n",
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    argv = ["tools/main.py", "a", "-x", "--name", "n", "--help", "--port", "2"]
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout == f"__main__ {argv} beside the script typed\n"


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("absent.py", 1, "cannot read the script absent.py: No such file"),
        ("-m absent", 1, "No module named absent"),
        ("-m", 2, "-m needs a module"),
        ("main.py --port many", 2, "--port takes a whole number"),
        ("--name n main.py", 2, "--name does not go with a script"),
        ("main.py", 0, "To serve its app: hotdesk run main:app"),
    ],
)
def test_a_mistake_is_explained(project, words, status, said):
    write_script(project, "app = Model.bind()")
    done = project.hotdesk("run", *words.split())
    assert done.returncode == status
    assert said in done.stderr


@pytest.mark.plain
def test_a_script_runs_once_and_ends_with_its_apps_when_it_has_used_them(project):
    project.write("weights.py", "import os; print('imported by', os.getpid(), flush=True)")
    write_script(
        project,
        "import weights",
        "large = bytes(20 << 20)",
        "print(len(serve.run(Model.options(num_replicas=2).bind(large)).remote().result()))",
    )
    done = project.hotdesk("run", "main.py", *ANY_PORT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[1:] == [str(20 << 20)]
    assert "imported by" not in done.stderr
    assert not project.pids()


def test_a_script_that_only_deploys_goes_on_serving_until_ctrl_c(project):
    server = serve_script(
        project, "serve.start(http_options={'port': 1})", "serve.run(Model.bind())"
    )
    server.wait_for_log("main.py has ended, and its apps go on serving")
    held = server.later("GET", "/?hold=1")
    wait_for((project.path / "began").exists)
    os.killpg(server.process.pid, signal.SIGINT)  # As a terminal does.
    server.wait_for_log("stopping once 1 request has finished")
    (project.path / "go on").touch()
    assert held.result().text == "hello"
    assert server.process.wait(PATIENCE_S) == 0


@pytest.mark.plain
def test_a_script_for_a_cluster_goes_on_serving_though_it_has_tried_its_app(project):
    server = serve_script(
        project,
        "ray.init(address='auto', runtime_env={'env_vars': {'WHO': 'cluster'}})",
        "who = serve.deployment(lambda: os.environ['WHO'], name='who')",
        "print('tried', ray.get(serve.run(who.bind()).remote()))",
        "ray.shutdown()",
    )
    server.wait_for_log("(?s)tried cluster.*go on serving")
    assert server.get().text == "cluster"
    assert server.stop() == 0


@pytest.mark.plain
def test_ctrl_c_is_the_scripts_to_catch(project):
    server = serve_script(
        project,
        "handle = serve.run(Model.bind())",
        "try:\n    print('waiting', flush=True); time.sleep(600)",
        "except KeyboardInterrupt:\n    print('last', handle.remote().result()); raise",
    )
    server.wait_for_log("waiting")
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait(PATIENCE_S) == 130
    server.wait_for_text("last hello")
    assert not project.pids()


@pytest.mark.plain
def test_a_blocking_run_is_interrupted_quietly_and_can_still_clean_up(project):
    server = serve_script(
        project,
        "print('buffered until it blocks')",
        "try:\n    serve.run(Model.bind(), blocking=True)",
        "finally:\n    print('last', serve.get_app_handle('default').remote().result())",
        env={"PYTHONUNBUFFERED": ""},
    )
    server.wait_for_log("buffered until it blocks")
    assert server.stop(signal.SIGINT) == 0
    server.wait_for_text("last hello")
    assert "Traceback" not in server.log()


@pytest.mark.plain
def test_two_signals_at_once_end_a_script_that_is_serving(project):
    server = serve_script(project, "serve.run(Model.bind())")
    server.wait_for_log("go on serving")
    for number in signal.SIGSTOP, signal.SIGTERM, signal.SIGINT, signal.SIGCONT:
        server.process.send_signal(number)
    server.process.wait(PATIENCE_S)
    wait_for(lambda: not project.pids())


def test_stopping_the_server_ends_a_script_that_sleeps(project):
    server = serve_script(project, "serve.run(Model.bind())", "time.sleep(600)")
    assert project.hotdesk("stop").returncode == 0
    assert server.process.wait(PATIENCE_S) == 0


def test_a_killed_script_takes_its_server_along(project):
    server = serve_script(
        project,
        "import threading",
        "thread = threading.Thread(target=serve.run, args=[Model.bind()])",
        "thread.start(); thread.join(); print('joined', flush=True); time.sleep(600)",
    )
    server.wait_for_log("joined")
    assert server.get().text == "hello"
    server.stop(signal.SIGKILL)
    wait_for(lambda: not project.pids())


@pytest.mark.plain
def test_failures_end_the_script_with_their_cause(project):
    write_script(
        project,
        "try:\n    serve.run(Model.bind(x for x in ()))",
        "except TypeError as error:\n    print(error)",
        "serve.run(Model.bind(1, 2))",
    )
    done = project.hotdesk("run", "main.py", *ANY_PORT)
    assert done.returncode == 1
    assert "Model cannot be sent to its replicas: cannot pickle 'generator'" in done.stdout
    assert "RuntimeError: Deploying application default failed" in done.stderr
    assert "takes from 1 to 2 positional arguments" in done.stderr
    assert not project.pids()


@pytest.mark.plain
def test_the_api_of_2022(project):
    """One program asks by HTTP and the other through a handle, as those of Ray 1.x did."""
    project.write(
        "main.py",
        """
        import asyncio, os, sys, urllib.request
        import ray
        from ray import serve

        ray.init()
        half = {"num_gpus": 0.5}
        serve.start(http_options={"port": int(sys.argv[1])})

        @serve.deployment(route_prefix="/mood", ray_actor_options=half, num_replicas=2)
        class Judge:
            def __init__(self, verdict):
                self.verdict = verdict

            async def __call__(self, request):
                return f"{(await request.body()).decode()} is {self.verdict}"

        @serve.deployment(name="length", ray_actor_options=half, num_replicas=2)
        class Ruler:
            def reconfigure(self, config):
                self.unit = config["unit"]

            def __call__(self, text):
                return f"{len(text)} {self.unit}"

            def gpus(self):
                return len(ray.get_gpu_ids())

            def pid(self):
                return os.getpid()

        @serve.deployment(route_prefix=None)
        async def relay(text):
            handle = serve.get_deployment("length").get_handle(sync=False)
            return await (await handle.remote(text))

        Judge.deploy("good")
        post = urllib.request.urlopen(Judge.url, b"tea")
        assert post.read() == b"tea is good"

        Ruler = Ruler.options(version="1", user_config={"unit": "letters"})
        Ruler.deploy()
        ruler = Ruler.get_handle()
        assert ray.get([ruler.remote("a" * n) for n in (1, 2)]) == ["1 letters", "2 letters"]
        assert ray.get(ruler.gpus.remote()) == 1
        relay.deploy()
        assert ray.get(relay.get_handle().remote("abc")) == "3 letters"
        assert (Ruler.url, relay.url) == (f"http://127.0.0.1:{sys.argv[1]}/length", None)

        Ruler = serve.get_deployment("length").options(num_replicas=1)
        Ruler.deploy()
        pid = ray.get(ruler.pid.remote())
        Ruler.options(user_config={"unit": "signs"}).deploy()
        assert ray.get([ruler.remote("a"), ruler.pid.remote()]) == ["1 signs", pid]
        Ruler.options(version="2").deploy()
        assert ray.get(ruler.pid.remote()) != pid

        Judge.delete()
        print(sorted(serve.list_deployments()))
        """,
    )
    gpus = SimulatedGpus([4096] * 2)
    done = project.hotdesk("run", "main.py", str(free_port()), "--admin-port", "0", env=gpus.env)
    assert (done.returncode, done.stdout) == (0, "['length', 'relay']\n"), done.stderr


def test_a_scripts_classes_keep_their_source(project):
    write_script(
        project,
        textwrap.dedent("""
        @serve.deployment
        class Older:
            def __init__(self, model):
                self.model = model

            async def __call__(self):
                raise ValueError(await (await self.model.remote()))

        serve.run(Older.bind(Model.bind())).remote().result()
        """),
    )
    said = project.hotdesk("run", "main.py", *ANY_PORT).stderr
    assert "    raise ValueError(await (await self.model.remote()))" in said
    assert "ValueError: hello" in said


def test_local_testing_mode_runs_an_app_beside_the_tests_mocks(project):
    project.write(
        "main.py",
        """
        import asyncio, threading
        from unittest import mock
        from ray import serve

        @serve.deployment(user_config={"tax": 2})
        class Till:
            def __init__(self, prices):
                self.prices = prices

            def reconfigure(self, config):
                self.tax = config["tax"]

            @serve.batch
            async def __call__(self, names):
                return [self.prices(name) + self.tax for name in names]

            def count(self):
                yield from (1, 2)
                raise KeyError

            async def hang(self, began, ended):
                began.set()
                try:
                    await asyncio.Event().wait()
                finally:
                    ended.set()

        @serve.deployment
        class Shop:
            def __init__(self, till):
                self.till = till

            async def __call__(self, name):
                return await self.till.remote(self.till.remote(name))

        prices = mock.Mock(return_value=10)
        shop = serve.run(Shop.bind(Till.bind(prices)), _local_testing_mode=True)
        assert shop.remote("tea").result() == 12
        assert prices.call_args_list == [mock.call("tea"), mock.call(12)]

        till, seen = serve.run(Till.bind(prices), _local_testing_mode=True), []
        try:
            seen.extend(till.options(stream=True).count.remote())
        except KeyError:
            print(seen)
        began, ended = threading.Event(), threading.Event()
        hanging = till.hang.remote(began, ended)
        began.wait()
        hanging.cancel()
        ended.wait()
        """,
    )
    done = project.hotdesk("run", "main.py", *ANY_PORT)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[1, 2]\n", "")


@pytest.mark.plain
def test_a_projects_own_tests(project):
    project.write(
        "shop/app.py",
        """
        from __future__ import annotations
        from fastapi import APIRouter, FastAPI
        from pydantic import BaseModel
        from ray import serve

        api, router = FastAPI(), APIRouter()
        api.state.currency = "EUR"

        class Basket(BaseModel):
            prices: list[int]

        @serve.deployment
        class Till:
            @serve.batch
            async def __call__(self, baskets):
                return [sum(basket.prices) for basket in baskets]

            @serve.multiplexed
            async def rate(self, name):
                return len(name)

        @serve.deployment
        @serve.ingress(api)
        class Shop:
            def __init__(self, till):
                self.till = till

            @router.post("/total")
            async def total(self, basket: Basket):
                return [await self.till.remote(basket), await self.till.rate.remote("vat")]

        api.include_router(router)
        app = Shop.bind(Till.bind())
        """,
    )
    project.write(
        "tests/test_shop.py",
        """
        import json, os, urllib.request
        import pytest, ray
        from ray import serve
        from shop.app import app

        @pytest.fixture
        def instance():
            ray.init()
            serve.start(http_options={"port": int(os.environ["PORT"])})
            yield f"http://127.0.0.1:{os.environ['PORT']}"
            serve.shutdown()
            ray.shutdown()

        @pytest.mark.parametrize("prefix", ["/a", "/b"])
        def test_total(instance, prefix):
            assert not serve.status().applications
            serve.run(app, route_prefix=prefix)
            kind = {"Content-Type": "application/json"}
            ask = urllib.request.Request(f"{instance}{prefix}/total", b'{"prices": [1, 2]}', kind)
            assert json.load(urllib.request.urlopen(ask)) == [3, 3]

        def test_that_fails():
            assert serve.status().applications

        def test_that_leaves_an_app():
            serve.start(proxy_location="Disabled")
            serve.run(serve.deployment(print).bind())
        """,
    )
    words = "run --admin-port 0 -m pytest -q -p no:cacheprovider"
    done = project.hotdesk(*words.split(), env={"PORT": str(free_port())})
    assert "1 failed, 3 passed" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 1
    assert not project.pids()


def test_a_request_can_deploy_and_delete(project):
    project.write(
        "main.py",
        MODEL
        + textwrap.dedent("""
        @serve.deployment
        def manager(request):
            if name := request.query_params.get("add"):
                serve.run(Model.bind(name), name=name, route_prefix=f"/{name}")
            else:
                serve.delete(request.query_params["delete"])
            return sorted(serve.status().applications)

        app = manager.bind()
        """),
    )
    server = project.serve("main:app", "--route-prefix", "/manage")
    assert server.get("/manage?add=new").json() == ["default", "new"]
    assert server.get("/new").text == "new"
    assert server.get("/manage?delete=new").json() == ["default"]


def test_check_stops_at_the_first_deployment(project):
    write_script(
        project,
        "print('chatter')",
        "serve.start(http_options={'port': 8123})",
        "serve.run(Model.options(num_replicas=3).bind(1, 2), name='m', route_prefix='/m')",
        "pathlib.Path('went on').touch()",
    )
    done = project.hotdesk("check", "main.py", "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    (app,) = found["apps"]
    assert (found["port"], app["route_prefix"], app["deployments"][0]["replicas"]) == (
        8123,
        "/m",
        3,
    )
    assert "The rest of the script is not run" in done.stderr
    assert not (project.path / "went on").exists()


def test_a_script_can_call_a_running_server_and_changes_it_only_by_deploy(project):
    project.write("first.py", MODEL + "app = Model.bind('first')")
    server = project.serve("first:app")
    write_script(
        project, "print(serve.get_app_handle('default').remote().result())", "serve.shutdown()"
    )
    assert project.hotdesk("run", "main.py").stdout == "first\n"
    assert server.get().text == "first"

    write_script(project, "serve.run(Model.bind('second'), name='b', route_prefix='/b')")
    done = project.hotdesk("deploy", "main.py")
    assert done.returncode == 0, done.stderr
    assert f"b is added, at http://127.0.0.1:{server.port}/b" in done.stderr
    assert "--replicas does not go" in project.hotdesk("deploy", "main.py", "--replicas=2").stderr
    assert [server.get(path).text for path in ("/", "/b")] == ["first", "second"]

    write_script(project, "print(sys.argv[1:])")
    assert "['--host', 'db']" in project.hotdesk("deploy", "main.py", "--", "--host", "db").stdout

    write_script(project, "serve.run(Model.bind(os.urandom(1 << 20)))")
    assert "Have the constructor load what is large" in project.hotdesk("deploy", "main.py").stderr
