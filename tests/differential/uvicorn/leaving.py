"""Clients that leave. All of a server's leave together, and only then may its handlers go on."""

import socket
import time

from differential.uvicorn.watching import (
    catch_up,
    connect,
    events,
    facets,
    open_gate,
    outcome,
    read_until,
    reset,
    story,
    tempt,
    wait_for_event,
)
from harness import head

_UPGRADE = (
    *("Upgrade: websocket", "Connection: Upgrade", "Sec-WebSocket-Version: 13"),
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
)
# Two frames with masks of zeros: the text "last", and a close with 1000.
_TEXT_AND_CLOSE = b"\x81\x84\0\0\0\0last" + b"\x88\x82\0\0\0\0\x03\xe8"


def _after_event(path, event="began", *headers, how=socket.socket.close):
    def leave(client, topic):
        connection = connect(client, head(f"{path}?{topic}", *headers))
        wait_for_event(client, topic, event)
        how(connection)

    return leave


def _after_reading(path, text=b"first", *headers, how=socket.socket.close):
    def leave(client, topic):
        connection = connect(client, head(f"{path}?{topic}", *headers))
        read_until(connection, text)
        how(connection)

    return leave


def _after_messages(client, topic):
    with connect(client, head(f"/late_reader?{topic}", *_UPGRADE)) as connection:
        read_until(connection, b"\r\n\r\n")
        connection.sendall(_TEXT_AND_CLOSE)


def _together(title, departures):
    def scenario(client):
        topics = {name: f"left-{index}" for index, name in enumerate(departures)}
        for name, leave in departures.items():
            leave(client, topics[name])
        catch_up(client)
        tempt()
        for topic in topics.values():
            open_gate(client, topic)
        return {name: story(client, topic) for name, topic in topics.items()}

    return facets(title, scenario, departures)


def _half_close(client):
    with connect(client, head("/deaf?half")) as connection:
        wait_for_event(client, "half")
        time.sleep(0.2)  # Right after its request, hotdesk would take it for no sign of leaving.
        connection.shutdown(socket.SHUT_WR)
        catch_up(client)
        catch_up(client)
        open_gate(client, "half")
        return {"the app": story(client, "half"), "the client": outcome(connection)}


def _mid_upload(client):
    start = head("/uploading?upload", "Content-Length: 100", method="POST")
    with connect(client, start + b"a part"):
        catch_up(client)
    catch_up(client)
    return events(client, "upload") and story(client, "upload")


RAW = {
    **_together(
        "a client leaves",
        {
            "before the reply": _after_event("/deaf"),
            "with a reset": _after_event("/deaf", how=reset),
            "an app that listens": _after_event("/listening", "read"),
            "in mid-stream": _after_reading("/streaming"),
            "a stream that is held up": _after_reading("/flooding", b"\0"),
            "after the reply": _after_reading("/afterwards"),
            "a WebSocket's handshake": _after_event("/undecided", "read", *_UPGRADE),
            "a WebSocket, with no close": _after_reading("/lingering", b"\r\n\r\n", *_UPGRADE),
            "a WebSocket, and its code": _after_reading("/echo", b"\r\n\r\n", *_UPGRADE),
            "a WebSocket, with a message unread": _after_messages,
        },
    ),
    **facets("half-close", _half_close, ["the app", "the client"]),
    "a client leaves in mid-upload": _mid_upload,
}

FRAMEWORKS = _together(
    "a client leaves",
    {
        "Starlette": _after_event("/starlette/plain"),
        **{
            f"{title}, {name}": leave
            for title, prefix in (("FastAPI", ""), ("BaseHTTPMiddleware", "/wrapped"))
            for name, leave in {
                "async route": _after_event(f"{prefix}/awaiting"),
                "def route": _after_event(f"{prefix}/blocking"),
                "is_disconnected": _after_event(f"{prefix}/polling", "read"),
                "stream": _after_reading(f"{prefix}/stream"),
                "quiet stream": _after_reading(f"{prefix}/quiet_stream"),
                "event stream": _after_reading(f"{prefix}/events"),
                "background tasks": _after_reading(f"{prefix}/tasks"),
            }.items()
        },
    },
)
