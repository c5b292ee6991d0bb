"""The same routes in FastAPI, bare and behind BaseHTTPMiddleware, and one in plain Starlette."""

import asyncio
import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, Request, UploadFile, WebSocket
from journal import block_at, note, wait_at, watched
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import FileResponse, JSONResponse, StreamingResponse
from starlette.routing import Route

routes = APIRouter()
pool = ThreadPoolExecutor(1)
pool.submit(int).result()


async def transaction(request: Request):
    with watched(request.url.query):
        yield request.url.query


Topic = Annotated[str, Depends(transaction)]


@routes.get("/pid")
async def pid():
    return os.getpid()


@routes.get("/awaiting")
async def awaiting(topic: Topic, tasks: BackgroundTasks):
    await wait_at(topic)
    tasks.add_task(note, topic, "background")


@routes.get("/blocking")
def blocking(topic: Topic, tasks: BackgroundTasks):
    block_at(topic)
    tasks.add_task(note, topic, "background")


@routes.get("/polling")
async def polling(topic: Topic, request: Request):
    await request.body()
    note(topic, "read")
    note(topic, (await request.receive())["type"])
    await wait_at(topic)
    note(topic, await request.is_disconnected())


async def finish(topic):
    await wait_at(topic)
    note(topic, "background")


async def endless():
    yield "first"
    while True:
        await asyncio.sleep(0.01)
        yield "more"


async def quiet():
    yield "first"
    await asyncio.Future()


@routes.get("/stream")
async def stream(topic: Topic):
    return StreamingResponse(endless(), background=BackgroundTask(finish, topic))


@routes.get("/quiet_stream")
async def quiet_stream(topic: Topic):
    return StreamingResponse(quiet(), background=BackgroundTask(finish, topic))


@routes.get("/events")
async def events(topic: Topic):
    async def on_close(message):
        note(topic, message["type"])

    return EventSourceResponse(
        quiet(), background=BackgroundTask(finish, topic), client_close_handler_callable=on_close
    )


@routes.get("/tasks")
async def several_tasks(topic: Topic, tasks: BackgroundTasks):
    tasks.add_task(block_at, topic)
    tasks.add_task(note, topic, "in a thread")
    tasks.add_task(finish, topic)
    tasks.add_task(int, "no number")
    tasks.add_task(note, topic, "after the failure")
    return "first"


@routes.get("/pool")
async def in_the_pool():
    return await asyncio.wrap_future(pool.submit(int, "7"))


@routes.get("/exit")
def exit_in_a_thread():
    sys.exit(3)


@routes.get("/exhausted")
def exhausted():
    return next(iter([]))


@routes.get("/broken_stream")
def broken_stream():
    return StreamingResponse(str(1 / number) for number in (1, 0))


@routes.get("/where/")
async def where(request: Request):
    return [str(request.url_for("pid")), request.client.host, request.state.model]


@routes.post("/upload")
async def upload(file: UploadFile):
    return [file.filename, len(await file.read())]


@routes.get("/file")
async def file():
    return FileResponse(__file__, media_type="text/plain")


@routes.websocket("/socket")
async def socket(socket: WebSocket):
    with watched(socket.url.query):
        await socket.accept()
        await socket.send_text(socket.state.model)
        await socket.receive_text()


async def plain(request):
    with watched(request.url.query):
        await wait_at(request.url.query)
        return JSONResponse([request.scope["root_path"], request.url.path])


@contextlib.asynccontextmanager
async def lifespan(_):
    yield {"model": "loaded"}


async def pass_on(request, call_next):
    return await call_next(request)


wrapped = FastAPI()
wrapped.include_router(routes)
wrapped.add_middleware(BaseHTTPMiddleware, dispatch=pass_on)

app = FastAPI(lifespan=lifespan)
app.include_router(routes)
app.mount("/wrapped", wrapped)
app.mount("/starlette", Starlette(routes=[Route("/plain", plain)]))
