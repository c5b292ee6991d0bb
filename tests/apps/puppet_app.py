"""An ASGI app that does as each request says. `tests/puppet.py` is the other end.

It notes what happens in the file `journal`, and waits at gates, which open when a file of their
name appears. Both are in the working folder.
"""

import ast
import asyncio
import hashlib
import json
import os
import subprocess
import sys
import time
from urllib.parse import parse_qsl

POLL_S = 0.005
PIECE_BYTES = 64 << 10


def note(event):
    with open("journal", "a") as journal:
        journal.write(f"{os.getpid()} {event}\n")


def block_at(gate):
    while not os.path.exists(gate):
        time.sleep(POLL_S)


async def wait_at(gate, poll_s=POLL_S):
    while not os.path.exists(gate):
        await asyncio.sleep(poll_s)


class Call:
    """Each public method is a route, whose parameters come from the query."""

    def __init__(self, scope, receive, send):
        self._scope, self._receive, self._send = scope, receive, send

    async def _pieces(self):
        while True:
            message = await self._receive()
            yield message.get("body", b"")
            if not message.get("more_body"):
                return

    async def _body(self):
        return b"".join([piece async for piece in self._pieces()])

    async def _start(self, headers=()):
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, body, more=True):
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def _answer(self, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        await self._start([(b"content-length", b"%d" % len(body))])
        await self._write(body, more=False)

    async def pid(self, name=None):
        if name:
            note(f"started {name}")
        await self._answer(os.getpid())

    async def echo(self):
        await self._answer(await self._body())

    async def checksum(self, gate=None):
        digest = hashlib.sha256()
        async for piece in self._pieces():
            digest.update(piece)
        if gate:
            note(f"started {gate}")
            await wait_at(gate)
        await self._answer(digest.hexdigest())

    async def scope(self, **_):
        text = json.dumps(self._scope, default=lambda raw: raw.decode("latin-1"))
        await self._answer(text.encode())

    async def hold(self, name, how="await", then="answer"):
        """Waits at the gate `name`, in one of the ways that real handlers take their time."""

        def block():
            block_at(name)
            if then == "raise":
                raise ValueError(f"{name} went wrong")

        if how != "thread":
            note(f"started {name}")
        try:
            if how == "block":
                block()
            elif how == "thread":
                await asyncio.to_thread(lambda: (note(f"started {name}"), block()))
            elif how == "yield-then-block":
                for _ in range(3):
                    await asyncio.sleep(0)
                block()
            elif how == "await-then-block":
                await wait_at(f"{name}-first")
                note(f"blocked {name}")
                block()
            else:
                await wait_at(name, 0 if how == "spin" else POLL_S)
        except asyncio.CancelledError:
            note(f"cancelled {name}")
            raise
        await self._answer(os.getpid())

    async def listen(self, name):
        await self._body()
        note(f"started {name}")
        note(f"heard {(await self._receive())['type']}")

    async def drip(self, name):
        """Streams one line, and another once the gate is open."""
        await self._start()
        await self._write(b"first\n")
        note(f"started {name}")
        try:
            await wait_at(name)
        except asyncio.CancelledError:
            note(f"cancelled {name}")
            raise
        await self._write(b"second\n", more=False)

    async def stick(self, more=""):
        """Blocks for ever, in the middle of its reply or after it."""
        await self._start()
        await self._write(b"first\n", more=bool(more))
        block_at("never")

    async def flood(self, name, pieces):
        """Streams numbered pieces as fast as it may, and never awaits anything else."""
        await self._start()
        try:
            for number in range(int(pieces)):
                await self._write(number.to_bytes(4, "big") * (PIECE_BYTES // 4))
                note(f"sent {name}")
        except (OSError, asyncio.CancelledError):
            note(f"cancelled {name}")
            raise
        await self._write(b"", more=False)

    async def babble(self, name):
        """Streams for ever, and never awaits anything else."""
        await self._start()
        note(f"started {name}")
        try:
            while True:
                await self._write(b"x" * 1024)
        except (OSError, asyncio.CancelledError):
            note(f"cancelled {name}")
            raise

    async def send(self, messages):
        """Sends these messages as they are. A string among them is a gate to wait at."""
        for message in ast.literal_eval(messages):
            await (wait_at(message) if isinstance(message, str) else self._send(message))
        note("sent all")

    async def fail(self):
        note("started fail")
        raise ValueError("the model went wrong")

    async def abandon(self, name, answer="", then="block"):
        """Fails while a thread of its own goes on: until the gate opens, or the client leaves."""
        loop = asyncio.get_running_loop()
        await self._body()

        def work():
            note(f"started {name}")
            if then == "block":
                return block_at(name)
            asyncio.run_coroutine_threadsafe(self._receive(), loop).result()

        try:
            await asyncio.wait_for(asyncio.to_thread(work), 0.2)
        finally:
            if answer:  # As Starlette does.
                await self._answer(b"sorry")

    async def exit(self):
        note("started exit")
        os._exit(3)

    async def spawn(self, session=""):
        """Starts a process that starts another, and answers with the pid of that one."""
        script = "import os, time; os.fork() or print(os.getpid(), flush=True); time.sleep(300)"
        child = subprocess.Popen(
            [sys.executable, "-c", script], stdout=subprocess.PIPE, start_new_session=bool(session)
        )
        await self._answer(int(child.stdout.readline()))


async def lifespan(receive, send):
    await receive()
    note("startup")
    while os.path.exists("hold-startup"):
        await asyncio.sleep(POLL_S)
    if os.path.exists("fail-startup"):
        await send({"type": "lifespan.startup.failed", "message": "the weights are missing"})
        return
    await send({"type": "lifespan.startup.complete"})
    await receive()
    note("shutdown")
    await send({"type": "lifespan.shutdown.complete"})


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        return await lifespan(receive, send)
    route = scope["path"].removeprefix(scope["root_path"]).strip("/").partition("/")[0]
    parameters = dict(parse_qsl(scope["query_string"].decode()))
    await getattr(Call(scope, receive, send), route or "scope")(**parameters)


note("imported")
