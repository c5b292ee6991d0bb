"""A FastAPI app that accepts work in every way that outlasts a request.

Each piece of work waits for the file `gate`, and then notes its name in the file `journal`.
"""

import asyncio
import atexit
import gzip
import multiprocessing
import os
import queue
import signal
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import asynccontextmanager

from fastapi import BackgroundTasks, FastAPI, WebSocket, WebSocketDisconnect
from sse_starlette import EventSourceResponse

FORK = multiprocessing.get_context("fork")
kept = []
thread_jobs, task_jobs, handed_on = queue.Queue(), asyncio.Queue(), asyncio.Queue()
shut_down = threading.Event()


def note(event):
    with open("journal", "a") as journal:
        journal.write(f"{event}\n")


def work(name):
    while not os.path.exists("gate"):
        time.sleep(0.005)
    time.sleep(0.2)  # Whatever is not waited for has gone by then.
    note(name)


async def work_async(name):
    while not os.path.exists("gate"):
        await asyncio.sleep(0.005)
    await asyncio.sleep(0.2)
    note(name)


def consume():
    while True:
        work(thread_jobs.get())


async def consume_async():
    while True:
        await work_async(await task_jobs.get())


async def hand_on():
    while True:
        name = await handed_on.get()
        if name == "handed-to-task":
            kept.append(asyncio.create_task(work_async(name)))
        else:
            threading.Thread(target=work, args=[name], daemon=True).start()


def tick():
    while True:
        time.sleep(0.05)


async def tick_async():
    try:
        while True:
            await asyncio.sleep(0.05)
    finally:
        note("ticker cancelled")


def work_after_shutdown():
    shut_down.wait()
    for _ in range(3):
        time.sleep(0.05)
    note("last thread")


@asynccontextmanager
async def lifespan(app):
    def chained(number, frame):
        note("told")
        previous(number, frame)

    previous = signal.signal(signal.SIGTERM, chained)
    atexit.register(note, "atexit")
    threading.Thread(target=consume, daemon=True).start()
    threading.Thread(target=work_after_shutdown).start()
    kept.extend(map(asyncio.create_task, (consume_async(), hand_on())))
    yield
    note("shutdown")
    shut_down.set()


app = FastAPI(lifespan=lifespan)


@app.post("/accept")
async def accept(kind: str, tasks: BackgroundTasks):
    match kind:
        case "background":
            tasks.add_task(work_async, kind)
        case "task":
            kept.append(asyncio.create_task(work_async(kind)))
        case "thread":
            threading.Thread(target=work, args=[kind], daemon=True).start()
        case "thread-queue":
            thread_jobs.put(kind)
        case "task-queue":
            task_jobs.put_nowait(kind)
        case "handed-to-task" | "handed-to-thread":
            handed_on.put_nowait(kind)
        case "program":
            script = "until [ -e gate ]; do sleep 0.05; done; sleep 0.2; echo program >> journal"
            subprocess.Popen(script, shell=True)
        case "thread-pool":
            kept.append(pool := ThreadPoolExecutor(1))
            pool.submit(time.sleep, 0.1)
            pool.submit(work, kind)
        case "process-pool":
            kept.append(pool := ProcessPoolExecutor(1, FORK))
            pool.submit(work, kind)
        case "multiprocessing-pool":
            kept.append(pool := FORK.Pool(1))
            pool.apply_async(work, [kind])
        case "process":
            FORK.Process(target=work, args=[kind]).start()
        case "waiting":
            threading.Thread(target=tick).start()
            threading.Timer(3600, note, ["timer"]).start()
            kept.append(subprocess.Popen("cat", stdin=subprocess.PIPE))
            atexit.register(subprocess.Popen(["sleep", "3600"]).terminate)
            kept.append(asyncio.create_task(tick_async()))
            kept.append(asyncio.create_task(asyncio.sleep(3600)))
        case "files":
            for file in open("plain.txt", "w"), gzip.open("packed.gz", "wt"):  # noqa: SIM115
                file.write("buffered")
                kept.append(file)
    return os.getpid()


@app.get("/events")
async def events():
    async def ticks():
        while True:
            yield "tick"
            await asyncio.sleep(0.05)

    return EventSourceResponse(ticks())


@app.get("/tokens")
async def tokens():
    async def two():
        yield "first"
        await work_async("tokens")
        yield "last"

    return EventSourceResponse(two(), ping=3600)


@app.websocket("/socket")
async def echo(socket: WebSocket):
    await socket.accept()
    try:
        while True:
            await socket.send_text(await socket.receive_text())
    except WebSocketDisconnect as closed:
        note(f"closed {closed.code}")
