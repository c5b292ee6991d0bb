"""The callee's side of a call."""

from collections.abc import AsyncIterator
from typing import Any

from hotdesk.base import errors
from hotdesk.spec.adapter import Answer, Route
from hotdesk.worker._native import Disconnected, Request
from hotdesk.worker.calls import serialization, shared_files
from hotdesk.worker.calls.serialization import ADDRESSES, ITEM, RAISED, RETURNED


async def answer(service: Answer | None, request: Request) -> None:
    body = await _receive(request)
    numbers = ADDRESSES.unpack_from(body)
    result_at, arguments_at = numbers[:3], numbers[3:]
    try:
        if arguments_at == shared_files.NOWHERE:
            fields, args, kwargs = serialization.unpack(memoryview(body)[ADDRESSES.size :])
        else:
            fields, args, kwargs = serialization.unpack(shared_files.view(arguments_at))
        route = Route(**fields)
        if service is None:
            raise errors.UserError(f"{route.app} takes only HTTP requests, and cannot be called")
        result = await service(route, args, kwargs)
        if not route.is_stream:
            status, (parts, size) = RETURNED, serialization.pack(result)
    except Exception as error:
        status, (parts, size) = RAISED, _report(request, error)
    else:
        if route.is_stream:
            return await _stream(request, result)

    is_shared = size >= shared_files.BYTES_MIN and _share(parts, result_at)
    reply = b"" if is_shared else b"".join(parts)
    headers = [(b"content-length", b"%d" % len(reply))]
    await request.send({"type": "http.response.start", "status": status, "headers": headers})
    await request.send({"type": "http.response.body", "body": reply})


async def _receive(request: Request) -> bytes:
    pieces = []
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise Disconnected("the caller has left")
        pieces.append(message["body"])
        if not message["more_body"]:
            return b"".join(pieces)


def _share(parts: serialization.Parts, address: shared_files.Address) -> bool:
    try:
        shared_files.write(address, parts)
    except OSError:
        return False
    return True


def _report(request: Request, error: Exception) -> tuple[serialization.Parts, int]:
    if request.is_abandoned:
        raise error
    errors.report(request.request_id, error)
    return serialization.pack((errors.explain(error), serialization.pack_exception(error)))


async def _stream(request: Request, items: AsyncIterator[Any]) -> None:
    """Streams items through the core, even large ones, so that its flow control paces them."""

    async def send(status: int, parts: serialization.Parts, size: int) -> None:
        body = b"".join([ITEM.pack(status, size), *parts])
        await request.send({"type": "http.response.body", "body": body, "more_body": True})

    try:
        await request.send({"type": "http.response.start", "status": RETURNED})
        async for item in items:
            await send(RETURNED, *serialization.pack(item))
            if request.is_abandoned:
                break
    except Exception as error:
        await send(RAISED, *_report(request, error))
    finally:
        if close := getattr(items, "aclose", None):
            await close()
    await request.send({"type": "http.response.body"})
