"""What a case asks with."""

import contextlib
import http.client
import json
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import harness


@dataclass(frozen=True)
class Client:
    port: int
    process: subprocess.Popen  # The server, which leads a process group. A case may stop it.
    folder: Path  # Where the server started.
    log: Callable[[], str]  # Its standard output and error so far.

    def request(self, path, body=None, headers=None, method=None):
        method = method or ("GET" if body is None else "POST")
        return harness.request(self.port, method, path, body, headers)

    def together(self, paths):
        """The replies to GET requests that are all sent at once."""
        with ThreadPoolExecutor(len(paths)) as pool:
            return list(pool.map(self.request, paths))

    def answers(self, paths):
        with contextlib.suppress(OSError, http.client.HTTPException):
            return all(self.request(path).status == 200 for path in paths)
        return False


def http_case(path, body=None, headers=None, method=None, *, show=(), parse=False):
    """A case of one request: its status, type and body, and the headers in `show`.

    With `parse` the body is read as JSON, so that its spacing and its order of keys do not count.
    """

    def case(client):
        reply = client.request(path, body, headers, method)
        content = json.loads(reply.body) if parse else reply.body.decode(errors="backslashreplace")
        shown = [reply.headers.get(name) for name in show]
        return [reply.status, reply.headers.get("Content-Type"), content, *shown]

    return case


def json_case(path, headers=None):
    """A case whose answer is what the app itself has found out."""
    return lambda client: client.request(path, None, headers).json()
