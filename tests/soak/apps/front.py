"""An ASGI app. Its paths are /KIND/NUMBER/SIZE/PIECES."""

import asyncio

from answers import content, digest, note_run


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


async def answer(scope, receive, send):
    kind, *numbers = scope["path"].split("/")[-4:]
    number, size, pieces = map(int, numbers)
    body = content(number, size)
    if kind == "upload":
        note_run(number)
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        body = digest(b"".join(part.get("body", b"") for part in parts))
    elif kind == "slow":
        await asyncio.sleep(0.005)
    await send({"type": "http.response.start", "status": 200})
    for _ in range(pieces - 1):
        await send({"type": "http.response.body", "body": body, "more_body": True})
    await send({"type": "http.response.body", "body": body})
