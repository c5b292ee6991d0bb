"""Apps that differ in their lifespans, and in what they do about signals."""

import asyncio
import json
import os
import signal

from journal import note, wait_at, watched

stopping = []


def app_with(lifespan):
    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            return await lifespan(receive, send)
        topic = scope["path"][1:]
        with watched(topic):
            if topic == "held":
                await wait_at(topic)
            while topic == "until_told" and not stopping:
                await asyncio.sleep(0.01)
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": json.dumps(os.getpid()).encode()})

    return app


async def step(receive, send, outcome="complete"):
    event = (await receive())["type"]
    note("lifespan", event)
    await send({"type": f"{event}.{outcome}", "message": "the app's own words"})


@app_with
async def ordinary(receive, send):
    await step(receive, send)
    await step(receive, send)


@app_with
async def fails_to_start(receive, send):
    await step(receive, send, "failed")


@app_with
async def fails_to_stop(receive, send):
    await step(receive, send)
    await step(receive, send, "failed")


@app_with
async def unsupported(receive, send):
    raise ValueError


@app_with
async def dies_while_serving(receive, send):
    await step(receive, send)
    raise SystemExit(3)


@app_with
async def slow(receive, send):
    note("lifespan", "began")
    await wait_at("startup")
    await step(receive, send)
    await step(receive, send)


@app_with
async def chains_a_handler(receive, send):
    """The usual way for an endless reply to learn that the server is stopping."""

    def on_signal(number, frame):
        note("lifespan", signal.Signals(number).name)
        stopping.append(True)
        servers[number](number, frame)

    servers = {each: signal.signal(each, on_signal) for each in (signal.SIGINT, signal.SIGTERM)}
    await step(receive, send)
    await step(receive, send)
