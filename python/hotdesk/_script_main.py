"""Runs a user's script as `python` would, and decides whether its apps keep serving afterwards."""

import atexit
import builtins
import importlib.machinery
import os
import runpy
import signal
import sys
import types
from typing import Any, NoReturn

from hotdesk.base import errors, output
from hotdesk.frameworks.ray_serve import _script  # The one framework that scripts deploy to.
from hotdesk.frameworks.ray_serve.config import _missing
from hotdesk.scripts import Invocation, server

_TEST_RUNNERS = "pytest", "unittest", "nose2"

_has_succeeded = False  # Whether the script ran to its end, or exited with status 0.


def main() -> None:
    command, *words = sys.argv[1:]
    flags, program = words[: words.index("--")], words[words.index("--") + 1 :]
    is_module = program[0] == "-m"
    invocation = Invocation(command=command, flags=flags, name=program[is_module])
    if command not in ("run", "check", "deploy"):
        _fail(f"`hotdesk {command}` does not take a script. Name the app in it, as in main:app")
    for variable in "_HOTDESK_SCRIPT", "_HOTDESK_CONTROL":
        os.environ.pop(variable, None)
    invocation.publish()

    sys.argv[:] = ["-m", *program[2:]] if is_module else program
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(invocation.name))
    app_dir = invocation.flag("--app-dir")
    sys.path[:0] = [folder, os.path.abspath(app_dir)] if app_dir else [folder]
    _script.prepare()
    try:
        server.prepare()
    except server.ServerError as error:
        _fail(str(error))

    # Registered first, so that it runs after the script's own exit functions and threads.
    atexit.register(_end, invocation, os.getpid())
    signal.signal(signal.SIGTERM, _terminate)
    _run(invocation.name, is_module=is_module)


def _fail(message: str) -> NoReturn:
    sys.exit(f"hotdesk: error: {message}")


def _run(name: str, *, is_module: bool) -> None:
    global _has_succeeded
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__dict__["__builtins__"] = builtins
    try:
        if is_module:
            runpy._run_module_as_main(name)  # type: ignore[attr-defined]
        else:
            _run_file(name, module)
    except SystemExit as exiting:
        _has_succeeded = not exiting.code
        raise
    except server.Interrupted:
        sys.exit(server.stop())
    except KeyboardInterrupt as interrupt:
        _show(interrupt)
        sys.exit(128 + signal.SIGINT)
    except BaseException as error:
        _show(error)
        sys.exit(1)
    _has_succeeded = True


def _run_file(name: str, module: types.ModuleType) -> None:
    path = os.path.abspath(name)
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        _fail(f"cannot read the script {name}: {error.strerror}")
    module.__file__ = path
    module.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)


def _show(error: BaseException) -> None:
    if isinstance(error, errors.UserError):
        print(f"hotdesk: error: {error}", file=sys.stderr)
        return
    frames = _trim(error.__traceback__)
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    if hint := _missing.explain_absence(error):
        print(f"hotdesk: {hint}", file=sys.stderr)


def _trim(frames: types.TracebackType | None) -> types.TracebackType | None:
    """Removes the frames that started the script, and those that waited for the server."""
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    last = frames
    while last and last.tb_next:
        if last.tb_next.tb_frame.f_code.co_filename == server.__file__:
            last.tb_next = None
        last = last.tb_next
    return frames


def _terminate(number: int, frame: Any) -> None:
    """Handles SIGTERM: lets the server finish its requests, and then ends this process."""
    signal.signal(number, signal.SIG_DFL)
    is_the_server = server.is_only_serving()
    status = server.stop()
    output.flush()
    if not is_the_server:
        signal.raise_signal(number)
        status = 128 + number  # Reached as PID 1, which ignores a signal with no handler.
    os._exit(status)


def _end(invocation: Invocation, pid: int) -> None:
    """Keeps serving after a successful script, if it has left apps running."""
    is_test = invocation.name in _TEST_RUNNERS or "_pytest.main" in sys.modules
    if os.getpid() != pid or not _has_succeeded or is_test:
        return
    if not server.has_acted():
        if hint := _script.explain_idleness(invocation.name):
            errors.warn(hint)
        elif invocation.command != "run":
            errors.warn(f"{invocation.name} has ended without deploying anything")
    if server.should_outlive_script():
        output.flush()
        sys.stderr.write(
            f"hotdesk: {invocation.name} has ended, and its apps go on serving. Ctrl-C stops them\n"
        )
        try:
            server.wait()
        except server.Interrupted:
            status = server.stop()
        except SystemExit as exiting:  # Python ignores SystemExit in an exit function.
            status = int(bool(exiting.code))
        if status:
            os._exit(status)
