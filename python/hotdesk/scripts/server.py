"""Starts, finds and controls the server that a script deploys to.

Under `hotdesk run` the server is a child process, which `start` starts and which ends with this
process. Under `hotdesk deploy`, and in a replica, the server was running already, and is never
stopped from here. Under `hotdesk check` there is no server: the first `deploy` is checked, and then
the process exits.
"""

import atexit
import contextlib
import dataclasses
import glob
import http.client
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future
from typing import Any, NoReturn

from hotdesk import scripts, spec
from hotdesk.base import errors, output
from hotdesk.base.errors import UserError
from hotdesk.base.origins import find_program
from hotdesk.worker import calls

_POLL_S = 0.005
_SIGNAL_DELAY_S_MAX = 1  # How long a signal that another thread received may go unnoticed.
_UCRED = struct.Struct("iII")  # pid, uid, gid


class ServerError(UserError):
    """The server refused a request, or is not running."""


def _sockets_of(pid: int | str) -> list[str]:
    """Returns a server's control sockets, named by src/admin/discovery.c. The pid may be "*"."""
    folder = os.environ.get("HOTDESK_RUNTIME_DIR") or f"/tmp/hotdesk-{os.geteuid()}"
    return glob.glob(f"{glob.escape(os.path.abspath(folder))}/{pid}-*.sock")


def _request(path: str, route: str, body: Any = None) -> dict[str, Any]:
    """Sends a control request, and returns the JSON reply. May wait for a model's whole start."""
    try:
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(None)  # The script may have set a default.
            connection.sock.connect(path)
            # Check the peer's uid: anyone can make a folder in /tmp, and we unpickle replies.
            peer = connection.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
            if _UCRED.unpack(peer)[1] != os.geteuid():
                raise PermissionError(f"{path} is another user's")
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


class Interrupted(KeyboardInterrupt):
    """Ctrl-C while the script was only serving, which is a normal exit."""


class _Child:
    """The server process. Its parent thread stays alive, as that thread's exit fires PDEATHSIG."""

    def __init__(self, command: list[str], env: dict[str, str]) -> None:
        self.owner = os.getpid()
        self.port: int | None = None
        # An eventfd signals the exit. With threading.Event, a signal handler could deadlock.
        self._has_ended, self._ended_fd = False, os.eventfd(0)
        weakref.finalize(self, os.close, self._ended_fd).atexit = False
        self._is_stopping = False
        started: Future[None] = Future()
        threading.Thread(
            target=self._run_and_wait, args=(command, env, started), name="hotdesk", daemon=True
        ).start()
        started.result()

    def _run_and_wait(self, command: list[str], env: dict[str, str], started: Future[None]) -> None:
        try:
            # A new session and no stdout, since Ctrl-C and standard output belong to the script.
            self.process = subprocess.Popen(
                ["hotdesk", *command],
                executable=find_program(),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
            )
        except BaseException as error:
            return started.set_exception(ServerError(f"cannot start the server: {error}"))
        # Block signals here: one delivered to this thread would not wake the main thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        started.set_result(None)
        self.process.wait()
        is_unexpected = self.port is not None and not self._is_stopping and not _state.is_waiting
        self._has_ended = True
        os.eventfd_write(self._ended_fd, 1)
        if is_unexpected:  # As after `hotdesk stop`. End the script too, which may be asleep.
            os.kill(self.owner, signal.SIGTERM)

    def has_ended(self, timeout_s: float | None = 0) -> bool:
        poll = select.poll()
        poll.register(self._ended_fd, select.POLLIN)
        poll.poll(None if timeout_s is None else timeout_s * 1000)
        return self._has_ended

    def stop(self) -> int:
        """Stops the server gracefully, or at once on Ctrl-C. Returns 1 if it failed."""
        self._is_stopping = True
        self.process.send_signal(signal.SIGTERM)
        while True:
            try:
                self.has_ended(None)
                return int(self.process.returncode != 0)
            except KeyboardInterrupt:
                self.process.send_signal(signal.SIGINT)


@dataclasses.dataclass
class _State:
    child: _Child | None = None
    is_client_only: bool = False  # The script only calls a server that was running already.
    has_started: bool = False
    has_acted: bool = False  # The script has deployed or deleted an app.
    was_used: bool = False  # The script has sent its apps a request or a call.
    is_detached: bool = False
    is_waiting: bool = False
    answer_fd: int = 1  # The real standard output, for the result of `hotdesk check`.
    http: spec.Http = dataclasses.field(default_factory=spec.Http)


_state = _State()
_lock = threading.RLock()


def prepare() -> None:
    """Sets up for `deploy` or `check`, before the script runs."""
    invocation = scripts.invocation()
    assert invocation
    if invocation.command == "deploy":
        names = {word.partition("=")[0] for word in invocation.flags if word.startswith("--")}
        for name in names - {"--port", "--app-dir"}:
            raise ServerError(
                f"{name} does not go with deploying a script. Set that in the script, or put the "
                "flag after -- if it is the script's"
            )
        if not (path := _find_running()):
            raise ServerError("you have no server running. Start one with `hotdesk run`")
        calls.point_at(path)
    elif invocation.command == "check":
        os.environ.setdefault("HOTDESK_INSTALL", "0")  # As for any other target.
        _state.answer_fd = os.dup(1)
        os.dup2(2, 1)


def is_running() -> bool:
    return bool(calls.control_path()) and not _state.is_client_only


def is_own() -> bool:
    """Whether the server, if there is one, ends with this process."""
    return _state.child.owner == os.getpid() if _state.child else not is_running()


def start(http: spec.Http) -> None:
    """Starts a server, unless there is one already."""
    with _lock:
        if is_running():
            return
        if _command() == "check":
            _state.http = _state.http if _state.has_started else http
            _state.has_started = True
            return
        _state.child = child = _Child(*_command_for("run", spec.Manifest(apps=[], http=http)))
        if not _state.has_started:
            sys.addaudithook(_detect_use)
        _state.has_started, _state.is_client_only = True, False
        try:
            calls.point_at(_wait_for_socket(child))
        except BaseException:
            stop()
            raise


def _wait_for_socket(child: _Child) -> str:
    while not child.has_ended(_POLL_S):
        for path in _sockets_of(child.process.pid):
            with contextlib.suppress(ServerError):
                if (state := _request(path, "/status"))["state"] == "serving":
                    child.port = state["port"]
                    return path
    raise ServerError("the server could not start. Its own message, above, says why")


def _command() -> str | None:
    return invocation.command if (invocation := scripts.invocation()) else None


def _command_for(command: str, manifest: spec.Manifest) -> tuple[list[str], dict[str, str]]:
    invocation = scripts.invocation()
    assert invocation
    env = scripts.environment_for_server(invocation.name, manifest)
    return [command, invocation.name, *invocation.flags], env


def visit_if_any() -> None:
    """Connects a script that calls apps, and has started no server, to a running one."""
    is_unconnected = not (_state.has_started or calls.control_path())
    if _command() == "run" and is_unconnected and (path := _find_running()):
        calls.point_at(path)
        _state.is_client_only = True


def _find_running() -> str | None:
    """Returns the control socket of the user's server, or None if none is running."""
    invocation, ports = scripts.invocation(), {}
    for path in _sockets_of("*"):
        with contextlib.suppress(ServerError):
            ports[path] = str(_request(path, "/status")["port"])
    wanted = invocation and invocation.flag("--port")
    found = [path for path in ports if wanted in (None, ports[path])]
    if ports and len(found) != 1:
        raise ServerError(f"choose one of your servers with --port: {', '.join(ports.values())}")
    return found[0] if found else None


def status() -> dict[str, Any]:
    """Returns the server's /status. With no server there are no apps."""
    path = calls.control_path()
    return _request(path, "/status") if path else {"apps": []}


def deploy(apps: list[spec.AppManifest], *, place: str) -> None:
    """Adds the apps, or replaces those of the same names, and returns once they are ready."""
    _state.has_acted = True
    if _command() == "check":
        _check(spec.Manifest(apps=apps, http=_state.http), place)
    manifest = {"version": spec.VERSION, **dataclasses.asdict(spec.Manifest(apps=apps))}
    request = {"target": place, "manifest": manifest, "folder": os.getcwd()}
    result = _request(calls.control_path() or "", "/deploy", request)
    if _command() == "deploy":  # Report here, since the running server logs elsewhere.
        for warning in result["warnings"]:
            errors.warn(warning)
        for app in result["apps"]:
            where = f", at {result['url']}{app['route_prefix']}" if app["route_prefix"] else ""
            sys.stderr.write(f"hotdesk: {app['name']} is {app['change']}{where}\n")


def _check(manifest: spec.Manifest, place: str) -> NoReturn:
    sys.stderr.write(f"hotdesk: checking what {place} deploys. The rest of the script is not run\n")
    output.flush()
    command, env = _command_for("check", manifest)
    program, answer_fd = find_program(), _state.answer_fd
    done = subprocess.run(["hotdesk", *command], executable=program, env=env, stdout=answer_fd)
    os._exit(done.returncode)


def delete(app: str) -> None:
    """Deletes an app, and returns once its replicas have ended."""
    if is_running() and any(each["name"] == app for each in status()["apps"]):
        _state.has_acted = True
        _request(calls.control_path() or "", "/delete", {"name": app})


def stop() -> int:
    """Stops this process's own server, if it has one. Returns 1 if that did not end well."""
    child = _state.child
    if not child or child.owner != os.getpid():
        return 0
    status = child.stop()
    _state.child = None
    calls.point_at("")
    return status


def wait() -> NoReturn:
    """Serves until Ctrl-C, which raises `Interrupted`, or until the server ends the script."""
    _state.is_waiting = True
    try:
        output.flush()
        while _state.child and not _state.child.has_ended(_SIGNAL_DELAY_S_MAX):
            pass
    except KeyboardInterrupt:
        raise Interrupted from None
    finally:
        _state.is_waiting = False
    sys.exit(stop())


def is_only_serving() -> bool:
    """Whether the script does nothing but serve, or has lost its server."""
    return _state.is_waiting or bool(_state.child and _state.child.has_ended())


def has_acted() -> bool:
    return _state.has_acted or _state.is_client_only


def detach() -> None:
    """Records that the script wants its apps to outlive it."""
    _state.is_detached = True


def is_detached() -> bool:
    return _state.is_detached


def _detect_use(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook that notices when the script connects to the server's port or call socket."""
    if event == "socket.connect" and _state.child:
        address = arguments[1]
        if isinstance(address, tuple):
            _state.was_used |= address[1:2] == (_state.child.port,)
        else:
            _state.was_used |= str(address).startswith("\0hotdesk-calls/")


def should_outlive_script() -> bool:
    """Whether to serve after the script ends. Not if it called its apps, unless it detached."""
    if not _state.child or _state.child.has_ended() or (_state.was_used and not _state.is_detached):
        return False
    return bool(status()["apps"])


atexit.register(stop)
