"""What Ray copies is copied, what it leaves live is live, and what it finishes is finished."""

import pytest
from harness import wait_for

COPIES = """
    import dataclasses, os
    from ray import serve

    class Tally:
        count = 0

    @dataclasses.dataclass
    class Settings:
        words: list

    DEFAULTS, CONFIG = Settings(["default"]), {"names": []}

    @serve.deployment(user_config=CONFIG)
    class Part:
        def __init__(self, settings, tally, module):
            settings.words.append("own")
            tally.count += 1
            self.settings, self.tally = settings, tally

        def reconfigure(self, config):
            self.name = config["names"].pop()

        def __call__(self):
            seen = DEFAULTS.words, self.settings.words, self.tally.count
            return [self.name, os.environ["CHOICE"], *seen]

    @serve.deployment
    class Front:
        def __init__(self, *parts):
            self.parts = parts

        async def __call__(self, request):
            return [await part.remote() for part in self.parts]

    parts = []
    for name in "ab":
        Part.user_config["names"][:] = [name]
        parts.append(Part.bind(DEFAULTS, Tally(), os))
    Part.ray_actor_options["runtime_env"] = {"env_vars": {"CHOICE": "late"}}
    app = Front.bind(*parts)
"""


@pytest.mark.parametrize("flags", [[], ["--replicas=2", "--replicas-per-process=2"]])
def test_arguments_and_user_config_are_copies_and_actor_options_are_live(project, flags):
    project.write("main.py", COPIES)
    answer = project.serve("main:app", *flags).get("/").json()
    assert answer == [[name, "late", ["default"], ["default", "own"], 1] for name in "ab"]


LEAVING = """
    import asyncio, os, pathlib
    from ray import serve

    class Model:
        def __del__(self):
            pathlib.Path("unloaded").touch()

    @serve.deployment
    class Writer:
        async def __call__(self):
            pathlib.Path("began").touch()
            while not os.path.exists("gate"):
                await asyncio.sleep(0.01)
            pathlib.Path("written").touch()

        async def poll(self):
            await asyncio.sleep(0.01)

    @serve.deployment
    class Front:
        def __init__(self, writer):
            self.writer = writer
            self.polling = asyncio.create_task(self.poll())

        async def poll(self):
            while True:
                await self.writer.poll.remote()

        @serve.multiplexed
        async def load(self, name):
            return Model()

        async def __call__(self, request):
            self.model = await self.load("m")

        def __del__(self):
            self.writer.remote()

    app = Front.bind(Writer.bind())
"""


def test_a_replica_that_stops_unloads_its_models_and_waits_for_its_calls(project):
    project.write("main.py", LEAVING)
    server = project.serve("main:app", "--drain-timeout=600")  # Endless polling must not hold it.
    assert server.get("/").status == 200
    server.process.terminate()
    wait_for(lambda: all((project.path / name).exists() for name in ("began", "unloaded")))
    project.write("gate", "")
    assert server.process.wait(60) == 0
    assert (project.path / "written").exists()
