"""An ASGI app. Its paths are /KIND/NUMBER/SIZE/PIECES."""

import asyncio
import zlib

import effects
from answers import content, describe


async def app(scope, receive, send):
    if scope["type"] == "websocket":
        await echo(receive, send)
    elif scope["type"] == "http":
        await answer(scope, receive, send)


async def echo(receive, send):
    await receive()
    await send({"type": "websocket.accept"})
    while (event := await receive())["type"] == "websocket.receive":
        await send({"type": "websocket.send", "bytes": event["bytes"]})


async def digest_body(receive):
    size, checksum, event = 0, 0, {"more_body": True}
    while event.get("more_body"):
        event = await receive()
        piece = event.get("body", b"")
        size, checksum = size + len(piece), zlib.crc32(piece, checksum)
    return describe(size, checksum)


async def answer(scope, receive, send):
    kind, *numbers = scope["path"].split("/")[-4:]
    number, size, pieces = map(int, numbers)
    if scope["method"] == "POST":
        effects.note_run(number)
    if kind == "slow":
        await asyncio.sleep(0.005)
    elif kind == "transfer":  # It must be finished even if its client leaves.
        await effects.work(number, 0.03)
    elif kind == "pool":
        effects.work_in_pool(number)
    elif kind == "thread":
        effects.work_in_thread(number)
    elif kind == "print":
        effects.chatter(size)
    body = await digest_body(receive) if kind == "upload" else content(number, size)
    headers = [(b"x-state", effects.state().encode())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for _ in range(pieces - 1):
        await send({"type": "http.response.body", "body": body, "more_body": True})
    await send({"type": "http.response.body", "body": body})
    if kind == "background":
        await effects.work(number)
