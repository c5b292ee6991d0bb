"""The ASGI lifespan protocol, from the server's side."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from hotdesk.base.errors import UserError, explain, warn
from hotdesk.spec.adapter import AsgiApp, Message
from hotdesk.worker import _control


@asynccontextmanager
async def lifespan(
    app: AsgiApp, *, finishes_startup: bool = False
) -> AsyncIterator[dict[str, Any]]:
    """Runs the app's start-up and shutdown around the block, and yields the state that it set.

    With `finishes_startup`, a server that stops meanwhile lets start-up finish, as uvicorn does.
    """
    if finishes_startup:
        _control.send("finish_startup")
    state: dict[str, Any] = {}
    scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": state}
    events: asyncio.Queue[Message] = asyncio.Queue()
    answers: asyncio.Queue[Message | None] = asyncio.Queue()
    raised: list[BaseException] = []

    async def send(message: Message) -> None:
        if not message["type"].startswith("lifespan."):  # The app took the scope for a request.
            raise RuntimeError(f"unexpected ASGI message of type {message['type']!r}")
        answers.put_nowait(message)

    async def run() -> None:
        try:
            await app(scope, events.get, send)
        except BaseException as error:
            raised.append(error)
        finally:
            answers.put_nowait(None)

    async def send_event(event: str) -> bool:
        """Returns False if the app ended with no answer, which means that it has no lifespan."""
        events.put_nowait({"type": f"lifespan.{event}"})
        answer = await answers.get()
        if answer is not None and answer["type"].endswith(".failed"):
            if raised:
                raise raised[0]
            raise UserError(f"the app's {event} failed: {answer.get('message', '')}".rstrip())
        return answer is not None

    task = asyncio.create_task(run())
    has_lifespan = await send_event("startup")
    if raised and not has_lifespan and events.empty():  # Warn only if the app read the event.
        warn(f"serving without the app's lifespan, which raised: {explain(raised[0])}")
    yield state
    if has_lifespan and not await send_event("shutdown") and raised:
        raise raised[0]
    task.cancel()
