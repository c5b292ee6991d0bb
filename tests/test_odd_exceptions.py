"""Whatever a request raises, and wherever, fails that request and no other."""

from harness import is_alive, wait_for

APP = """
    import asyncio, builtins, os, sys
    from concurrent.futures import ThreadPoolExecutor
    from fastapi import BackgroundTasks, FastAPI
    from fastapi.responses import StreamingResponse
    from ray import serve

    class Unprintable(Exception):
        def __str__(self):
            raise SystemExit

        @property
        def __notes__(self):
            raise KeyboardInterrupt

    class Exhausted(StopIteration):
        pass

    def fail(name):
        if name == "group" and sys.version_info >= (3, 11):
            raise BaseExceptionGroup("several", [SystemExit(), ValueError()])
        raise {**vars(builtins), **vars(asyncio), **globals()}.get(name, ValueError)

    async def fail_async(name):
        fail(name)

    api, pool = FastAPI(), ThreadPoolExecutor(1)

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    def callee(name):
        return fail(name) if name else os.getpid()

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    @serve.ingress(api)
    class Front:
        def __init__(self, callee):
            self.callee, self.released = callee, asyncio.Event()

        @api.get("/pids")
        async def pids(self):
            return os.getpid(), await self.callee.remote("")

        @api.get("/hold")
        async def hold(self):
            await self.released.wait()

        @api.get("/release")
        async def release(self):
            self.released.set()

        @api.get("/def")
        def in_def(self, name: str):
            fail(name)

        @api.get("/{place}")
        async def elsewhere(self, place: str, name: str, tasks: BackgroundTasks):
            match place:
                case "handler":
                    fail(name)
                case "thread":
                    await asyncio.to_thread(fail, name)
                case "pool":
                    await asyncio.wrap_future(pool.submit(fail, name))
                case "task":
                    await asyncio.create_task(fail_async(name))
                case "call":
                    await self.callee.remote(name)
                case "background":
                    tasks.add_task(fail_async, name)
                case "callback":
                    asyncio.get_running_loop().call_soon(fail, name)
                case "generator":
                    return StreamingResponse(fail(name) for _ in "x")

    app = Front.bind(callee.bind())
"""
NAMES = [
    *("SystemExit", "KeyboardInterrupt", "GeneratorExit", "CancelledError"),
    *("StopIteration", "Exhausted", "Unprintable", "group"),
]


def test_an_odd_exception_fails_only_its_request(project):
    project.write("main.py", APP)
    server = project.serve("main:app")
    pids = server.get("/pids").json()
    neighbour = server.later("GET", "/hold")
    server.wait_for_counts(running=1)

    for name in NAMES:
        for place in "handler", "def", "thread", "pool", "task", "call":
            assert server.get(f"/{place}?name={name}").status == 500, (place, name)
        for place in "background", "callback":
            assert server.get(f"/{place}?name={name}").status == 200, (place, name)
        cut = server.later("GET", f"/generator?name={name}").exception()
        assert type(cut).__name__ in ("IncompleteRead", "ConnectionResetError"), name

    server.get("/release")
    assert neighbour.result().status == 200
    assert server.get("/pids").json() == pids
    wait_for(lambda: server.deployment()["replicas"][0]["running"] == 0)


def test_an_exit_from_a_health_check_or_a_watchdog_replaces_the_replica_gently(project):
    project.write(
        "main.py",
        """
        import asyncio, os, sys
        from pathlib import Path
        from ray import serve

        @serve.deployment(health_check_period_s=0.05, graceful_shutdown_timeout_s=0)
        class Model:
            def __init__(self):
                self.watchdog = asyncio.create_task(self.watch())

            async def watch(self):
                while not Path(f"watchdog-{os.getpid()}").exists():
                    await asyncio.sleep(0.01)
                sys.exit("gave up")

            def check_health(self):
                if Path(f"check-{os.getpid()}").exists():
                    sys.exit("is sick")

            async def __call__(self, request):
                while request.method == "POST" and not Path("gate").exists():
                    await asyncio.sleep(0.01)
                return os.getpid()

        app = Model.bind()
        """,
    )
    server = project.serve("main:app")
    replies = {}
    for way in "check", "watchdog":
        pid = server.get().json()
        replies[pid] = server.later("POST", "/")
        server.wait_for_counts(running=len(replies), waiting=0)
        project.write(f"{way}-{pid}", "")
        wait_for(lambda: server.get().json() not in replies)
    server.wait_for_text("is sick")
    server.wait_for_text("gave up")
    project.write("gate", "")
    assert [reply.result().json() for reply in replies.values()] == list(replies)
    wait_for(lambda: not any(map(is_alive, replies)))
