"""Requests to a server's control socket."""

import contextlib
import glob
import http.client
import json
import os
import socket
import struct
from typing import Any

from hotdesk.base.errors import UserError

_CREDENTIALS = struct.Struct("iII")


class ServerError(UserError):
    """The server's refusal, or its absence."""


def sockets_of(pid: int | str) -> list[str]:
    """Returns a server's control sockets, named by src/admin/discovery.c. The pid may be "*"."""
    folder = os.environ.get("HOTDESK_RUNTIME_DIR") or f"/tmp/hotdesk-{os.geteuid()}"
    return glob.glob(f"{glob.escape(os.path.abspath(folder))}/{pid}-*.sock")


def ask(path: str, route: str, body: Any = None) -> dict[str, Any]:
    """Sends a request, and returns the JSON reply. It may wait for a model's whole start."""
    try:
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            _connect(connection.sock, path)
            if body is None:
                connection.request("GET", route)
            else:
                connection.request("POST", route, json.dumps(body).encode())
            reply = connection.getresponse()
            text = reply.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        raise ServerError(f"the server has stopped ({error}). Its log says why") from None
    if "json" not in reply.headers.get("Content-Type", ""):
        raise ServerError(text)
    answer: dict[str, Any] = json.loads(text)
    if "error" in answer:
        raise ServerError(answer["error"])
    return answer


def _connect(end: socket.socket, path: str) -> None:
    end.settimeout(None)  # The script may have set a default.
    end.connect(path)
    # Anyone can make a folder in /tmp, and what this server answers will be unpickled.
    credentials = end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
        raise PermissionError(f"{path} is another user's")
