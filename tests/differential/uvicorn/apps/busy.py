"""An app that has every kind of work under way when it is told to stop."""

import asyncio
import atexit
import contextlib
import os
import queue
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from journal import block_at, is_open, note, wait_at, watched
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route, WebSocketRoute

pool, inbox, tasks = ThreadPoolExecutor(1), queue.Queue(), []
atexit.register(note, "exit handler", "ran")


def job(topic):
    with watched(topic):
        block_at("exit")


async def forever():
    with watched("task"):
        while True:
            await asyncio.sleep(0.1)


def until_an_error(rows):
    with watched("a loop that an exception ends"):
        try:
            while True:
                time.sleep(0.01)
                next(rows)
        except StopIteration:
            pass


def paced(rows):
    with watched("a loop that an event paces"):
        pause = threading.Event()
        for _ in rows:
            pause.wait(0.01)


def consume():
    """A thread that only the lifespan's shutdown ends."""
    with watched("consumer"):
        inbox.get()


@contextlib.asynccontextmanager
async def lifespan(_):
    consumer = threading.Thread(target=consume)
    consumer.start()
    with watched("lifespan"):
        yield
        note("lifespan", "stopping")
        inbox.put(None)
        await asyncio.to_thread(consumer.join)


async def pid(_):
    return JSONResponse(os.getpid())


async def running(_):
    with watched("request"):
        await wait_at("requests")
    return JSONResponse("whole")


async def abandoned(_):
    with watched("abandoned request"):
        await wait_at("background")
    return JSONResponse("whole")


async def upload(request):
    return JSONResponse(len(await request.body()))


async def stream(_):
    async def pieces():
        yield "first"
        await wait_at("requests")
        yield " and last"

    return StreamingResponse(pieces())


async def events(_):
    async def pieces():
        with watched("event stream"):
            yield "first"
            await asyncio.Future()

    return EventSourceResponse(pieces())


async def socket(socket):
    with watched("socket"):
        await socket.accept()
        note("socket", (await socket.receive())["code"])


async def background(_):
    async def work():
        with watched("background task"):
            await wait_at("background")
            child = await asyncio.to_thread(subprocess.run, ["true"])
            note("background task", child.returncode)

    return JSONResponse("accepted", background=BackgroundTask(work))


async def detach(_):
    for number in range(3):
        pool.submit(job, f"pool job {number}")
    threading.Thread(target=job, args=["thread"], daemon=False).start()
    for target in until_an_error, paced:
        rows = iter(lambda: is_open("loops"), True)
        threading.Thread(target=target, args=[rows], daemon=False).start()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    asyncio.get_running_loop().run_in_executor(None, job, "executor job")
    tasks.append(asyncio.create_task(forever()))
    return JSONResponse("accepted")


handlers = pid, running, abandoned, upload, stream, events, background, detach
routes = [Route(f"/{each.__name__}", each, methods=["GET", "POST"]) for each in handlers]
app = Starlette(routes=[*routes, WebSocketRoute("/socket", socket)], lifespan=lifespan)
