"""A `hotdesk run` of the check's own, on loopback."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tools.gpu_check._report import Failure, require

_PATIENCE_S = 180
_POLL_S = 0.02

T = TypeVar("T")


class Server:
    def __init__(self, config: Path, env: Mapping[str, str], deadline: float) -> None:
        """No wait goes past `deadline`, a `time.monotonic()`."""
        self._deadline = deadline
        self._log = config.with_name("log")
        self.port, self._admin_port = _free_ports()
        ports = "--port", str(self.port), "--admin-port", str(self._admin_port)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "hotdesk", "run", config, *ports],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_until_ready(self) -> None:
        def is_ready() -> bool:
            require(self._process.poll() is None, "the server did not start")
            with contextlib.suppress(Failure):
                self._get(self.port, "/-/healthz")
                return True
            return False

        self.wait_for(is_ready, "the server to be ready")

    def wait_for(self, condition: Callable[[], T | None], what: str) -> T:
        deadline = time.monotonic() + self._patience_s()
        while not (value := condition()):
            require(time.monotonic() < deadline, f"gave up waiting for {what}")
            time.sleep(_POLL_S)
        return value

    def ask(self, path: str) -> Any:
        return json.loads(self._get(self.port, path))

    def deployment(self, app: str) -> Any:
        status = json.loads(self._get(self._admin_port, "/status"))
        return next(each for each in status["apps"] if each["name"] == app)["deployments"][0]

    def host_bytes(self) -> int:
        """The PSS of the server and of everything below it, by the kernel's account."""
        total, pids = 0, [str(self._process.pid)]
        for pid in pids:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                rollup = Path("/proc", pid, "smaps_rollup").read_text()
                total += sum(int(kib) << 10 for kib in re.findall(r"^Pss: +(\d+)", rollup, re.M))
                for children in Path("/proc", pid).glob("task/*/children"):
                    pids += children.read_text().split()
        return total

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def stop(self) -> int:
        """Returns its exit status. If it has to be killed, its keeper ends the replicas."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._process.kill()
        return self._process.wait()

    def _patience_s(self) -> float:
        left_s = self._deadline - time.monotonic()
        require(left_s > 0, "the check has run out of time")
        return min(left_s, _PATIENCE_S)

    def _get(self, port: int, path: str) -> bytes:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=self._patience_s())
        try:
            connection.request("GET", path)
            reply = connection.getresponse()
            body = reply.read()
        except (OSError, http.client.HTTPException) as error:
            raise Failure(f"GET {path} failed: {error}") from None
        finally:
            connection.close()
        require(reply.status == 200, f"GET {path} got {reply.status}: {body[:500]!r}")
        return body


def _free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]
