"""An ASGI app with no framework. A path's first segment names its handler."""

import asyncio
import codecs
import contextvars
import faulthandler
import http
import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ProcessPoolExecutor

from journal import note, wait_at, watched

HANDLERS = {}
origin = contextvars.ContextVar("origin", default="nowhere")
origin.set("the import")
signal.signal(signal.SIGUSR1, lambda *_: note("SIGUSR1", "handled"))


def handler(function):
    HANDLERS[function.__name__] = function
    return function


class Call:
    def __init__(self, scope, receive, send):
        self.scope, self.receive, self.send = scope, receive, send
        self.word = scope["query_string"].decode("latin-1")

    async def start(self, *headers, status=200):
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, body, *, more=False):
        await self.send({"type": "http.response.body", "body": body, "more_body": more})

    async def answer(self, value):
        await self.start()
        await self.write(json.dumps(value, default=lambda raw: raw.decode("latin-1")).encode())

    async def read(self):
        """The body, or None if the client has left."""
        body = b""
        while (event := await self.receive())["type"] == "http.request":
            body += event.get("body", b"")
            if not event.get("more_body"):
                return body
        return None

    async def accept(self, **fields):
        await self.receive()
        await self.send({"type": "websocket.accept", **fields})


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        await receive()
        scope["state"].update(shared=[], replaced="at start-up")
        origin.set("the lifespan")
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, note, "SIGUSR2", "handled")
        note("lifespan", [sorted(scope), scope["asgi"]])
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await send({"type": "lifespan.shutdown.complete"})
    else:
        name = scope["path"].lstrip("/").partition("/")[0]
        await HANDLERS.get(name, show_scope)(Call(scope, receive, send))


async def attempt(awaitable):
    try:
        await awaitable
    except OSError:
        return "OSError"
    except Exception:
        return "another error"
    return "no error"


# ---- What a request brings ----


async def show_scope(call):
    scope = {**call.scope, "state": sorted(call.scope["state"])}
    if scope["type"] == "http":
        await call.answer(scope)
    else:
        await call.accept(subprotocol=scope["subprotocols"][-1], headers=[(b"x-mine", b"1")])
        text = json.dumps(scope, default=lambda raw: raw.decode("latin-1"))
        await call.send({"type": "websocket.send", "text": text})
        await call.receive()


@handler
async def pid(call):
    await call.answer(os.getpid())


@handler
async def digest(call):
    body = await call.read()
    await call.answer([len(body), zlib.crc32(body)])


@handler
async def state(call):
    mine = call.scope["state"]
    mine["shared"].append(call.word)
    seen, mine["replaced"] = dict(mine), call.word
    await call.answer(seen)


@handler
async def context(call):
    seen = origin.get()
    origin.set("a request")
    await call.answer(seen)


@handler
async def listen_past_the_reply(call):
    with watched(call.word):
        await call.read()
        listener = asyncio.ensure_future(call.receive())
        await call.start()
        await call.write(b"a", more=True)
        await wait_at(call.word)
        note(call.word, listener.done())
        await call.write(b"b")
        note(call.word, [await listener, await call.receive()])


@handler
async def give_up_a_receive(call):
    """As Starlette's `is_disconnected` does. No part of the body may be lost by it."""
    listener = asyncio.ensure_future(call.receive())
    listener.cancel()
    await digest(call)


# ---- Replies ----


@handler
async def status(call):
    await call.start(status=int(call.word))
    await call.write(b"" if call.word in ("204", "304") else b"text")


@handler
async def headers(call):
    pairs = [b"Set-Cookie", b"a=1"], (b"set-cookie", b"b=2"), (b"x-empty", b""), (b"x-odd", b"\xe9")
    start = {"type": "http.response.start", "status": http.HTTPStatus.CREATED}
    await call.send({**start, "headers": iter(pairs)})
    await call.send({"type": "http.response.body"})


@handler
async def header(call):
    await call.start(tuple(call.word.encode().split(b"=")))
    await call.write(b"te", more=True)
    await call.write(b"xt")


@handler
async def split_header(call):
    await call.start((b"x-mine", b"a\r\nx-forged: b"))
    await call.write(b"text")


@handler
async def reuse_a_buffer(call):
    await call.start()
    buffer = bytearray(int(call.word))
    for letter in b"abc":
        buffer[:] = bytes([letter]) * len(buffer)
        await call.write(memoryview(buffer) if letter % 2 else buffer, more=True)
    buffer[:] = bytes(len(buffer))
    await call.write(b"")


@handler
async def head_first(call):
    await call.start()
    await wait_at(call.word)
    await call.write(b"text")


@handler
async def no_reply(call):
    pass


@handler
async def half_a_reply(call):
    await call.start()
    await call.write(b"text", more=True)
    if call.word == "raise":
        raise ValueError


@handler
async def out_of_turn(call):
    with watched(call.word):
        note(call.word, await attempt(call.write(b"early")))
        await call.start()
        note(call.word, await attempt(call.start()))
        await call.write(b"text")
        note(call.word, await attempt(call.write(b"late")))


@handler
async def raise_after_the_reply(call):
    await call.answer("text")
    raise ValueError


# ---- Odd exceptions ----


class Unprintable(Exception):
    def __str__(self):
        raise ValueError

    __repr__ = __str__


class Unusual(BaseException):
    pass


ERRORS = {
    "SystemExit": lambda: SystemExit(3),
    "KeyboardInterrupt": KeyboardInterrupt,
    "CancelledError": asyncio.CancelledError,
    "GeneratorExit": GeneratorExit,
    "StopIteration": StopIteration,
    "StopAsyncIteration": StopAsyncIteration,
    "MemoryError": MemoryError,
    "BrokenPipeError": BrokenPipeError,
    "BaseException": Unusual,
    "unprintable": Unprintable,
    "surrogate": lambda: ValueError("\ud800\0"),
}


@handler
async def fail(call):
    def throw():
        raise ERRORS[call.word.removeprefix("thread-")]()

    if call.word == "cancel":
        asyncio.current_task().cancel()
        await asyncio.Future()
    if call.word.startswith("thread-"):
        await asyncio.to_thread(throw)
    throw()


# ---- Clients that leave ----


@handler
async def deaf(call):
    with watched(call.word):
        await wait_at(call.word)
        note(call.word, await attempt(call.answer("text")))


@handler
async def listening(call):
    with watched(call.word):
        await call.read()
        note(call.word, "read")
        note(call.word, await call.receive())
        await wait_at(call.word)
        note(call.word, await call.receive())


@handler
async def streaming(call):
    with watched(call.word):
        await call.read()
        await call.start()
        await call.write(b"first", more=True)
        note(call.word, await call.receive())
        await wait_at(call.word)
        note(call.word, await attempt(call.write(bytes(1 << 20), more=True)))
        note(call.word, await attempt(call.write(b"")))


@handler
async def flooding(call):
    """Is held up in `send` when its client leaves."""
    with watched(call.word):
        await call.start()
        for _ in range(64):
            await call.write(bytes(1 << 20), more=True)
        await call.write(b"")


@handler
async def afterwards(call):
    with watched(call.word):
        await call.answer("first")
        await wait_at(call.word)


@handler
async def uploading(call):
    with watched(call.word):
        note(call.word, await call.read() is not None)
        await call.answer("text")


# ---- WebSockets ----


@handler
async def echo(call):
    with watched(call.word):
        await call.accept()
        while (event := await call.receive())["type"] == "websocket.receive":
            await call.send({**event, "type": "websocket.send"})
        note(call.word, [event["code"], event.get("reason") or ""])


@handler
async def late_reader(call):
    with watched(call.word):
        await call.accept()
        await wait_at(call.word)
        while (event := await call.receive())["type"] == "websocket.receive":
            note(call.word, event["text"])
        note(call.word, event["code"])


@handler
async def lingering(call):
    with watched(call.word):
        await call.accept()
        note(call.word, (await call.receive())["type"])
        await wait_at(call.word)
        note(call.word, await attempt(call.send({"type": "websocket.send", "text": "late"})))


@handler
async def undecided(call):
    with watched(call.word):
        await call.receive()
        note(call.word, "read")
        await wait_at(call.word)
        note(call.word, (await call.receive())["type"])


@handler
async def end_socket(call):
    when, _, how = call.word.partition("-")
    await (call.accept() if when == "open" else call.receive())
    if how == "close":
        await call.send({"type": "websocket.close", "code": 4001, "reason": "é"})
    elif how == "respond":
        await call.send({"type": "websocket.http.response.start", "status": 401, "headers": []})
        await call.send({"type": "websocket.http.response.body", "body": b"text"})
    elif how != "return":
        raise ERRORS[how]()


# ---- The process ----


@handler
async def surroundings(call):
    await call.answer(
        {
            "main thread": threading.current_thread() is threading.main_thread(),
            "loop": type(asyncio.get_running_loop()).__module__,
            "folder": os.path.samefile(".", os.path.dirname(__file__)),
            "recursion limit": sys.getrecursionlimit(),
            "blocked signals": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            "may have children": not multiprocessing.current_process().daemon,
        }
    )


@handler
async def children(call):
    """A signal that the server ignores or blocks would stay so in a child."""
    statuses = [subprocess.run(["sh", "-c", "exit 3"]).returncode]
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE:
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        child.send_signal(number)
        child.communicate()
        statuses.append(child.returncode)
    child = await asyncio.create_subprocess_exec("sh", "-c", "exit 4")
    await call.answer([*statuses, await child.wait()])


def square(number):
    return number * number


@handler
async def process_pool(call):
    with ProcessPoolExecutor(1, multiprocessing.get_context(call.word)) as pool:
        result = await asyncio.get_running_loop().run_in_executor(pool, square, 7)
    await call.answer(result)


@handler
async def alarm(call):
    def interrupt(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        threading.Event().wait()
    except TimeoutError:
        await call.answer("interrupted")


kept = []  # A wrapper that is collected closes what it wraps.


@handler
async def rewrap(call):
    kept.append(sys.stdout)
    if call.word == "buffer":
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
    elif call.word == "detach":
        sys.stdout = io.TextIOWrapper(sys.stdout.detach(), encoding="utf-8")
    elif call.word == "reconfigure":
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    elif call.word == "raw":
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer.raw, encoding="utf-8", write_through=True)
    elif call.word == "codecs":
        sys.stdout = codecs.getwriter("utf-8")(sys.stdout.buffer)
    elif call.word == "descriptor":
        sys.stdout = os.fdopen(sys.stdout.fileno(), "w", 1, encoding="utf-8")
    print(f"é by {call.word}", flush=True)
    faulthandler.enable(sys.stdout)
    subprocess.run(["echo", f"a child by {call.word}"], stdout=sys.stdout, check=True)
    if call.word in ("raw", "codecs"):  # These have no `buffer` that the next could wrap.
        kept[-1], sys.stdout = sys.stdout, kept[-1]
    await call.answer("printed")
