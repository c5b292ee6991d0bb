"""Carries an app from a script to its replicas, so that the script need not run again.

As in Ray, what the script defines travels by value, with the globals that it uses as they are now.
What a module defines travels by name, and each replica imports that module.
"""

import base64
import contextlib
import copyreg
import io
import marshal
import os
import pickle
import sys
import threading
import types
import weakref
import zlib
from collections import ChainMap
from typing import Any, ClassVar

import cloudpickle  # type: ignore[import-untyped]

from hotdesk.base.errors import UserError
from hotdesk.frameworks.ray_serve.api._deployment import Application
from hotdesk.frameworks.ray_serve.config._plan import Options
from hotdesk.frameworks.ray_serve.replica import _ingress
from hotdesk.worker.calls import shared_files
from hotdesk.worker.template import boundary

_INLINE_BYTES_MAX = 256 << 10  # An inline pickle repeats per deployment, in a message of <= 8 MiB.
_MODULES_MAX = 256  # Modules that the template preloads. A replica imports the rest itself.


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table: ClassVar[Any] = ChainMap(
        {
            # Marshal code: cloudpickle drops the file name, which source and tracebacks need.
            types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
            # Send a lock as a new lock. FastAPI keeps one with each included router.
            type(threading.Lock()): lambda _: (_new_lock, (False,)),
            type(threading.RLock()): lambda _: (_new_lock, (True,)),
        },
        cloudpickle.Pickler.dispatch_table,
        copyreg.dispatch_table,
    )

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.modules: dict[str, None] = {}  # The modules that unpickling will import, in order.

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.ModuleType:
            self.modules[value.__name__] = None
        elif issubclass(type(value), type | types.FunctionType):
            self.modules[value.__module__] = None
        starlette = sys.modules.get("starlette.datastructures")
        if type(value) is types.FunctionType and "fastapi" in sys.modules:
            _evaluate_annotations(value)
        elif starlette and type(value) is starlette.State:
            return starlette.State, (value._state,)  # Plain unpickling would recurse for ever.
        return super().reducer_override(value)


def _evaluate_annotations(function: types.FunctionType) -> None:
    """Evaluates string annotations now, since the replica's globals may lack their names."""
    for name, annotation in function.__annotations__.items():
        if isinstance(annotation, str):
            with contextlib.suppress(Exception):
                function.__annotations__[name] = eval(annotation, function.__globals__)


class Shipment:
    """A pickled app. `label` tells replicas where to find it, and is valid while this lives."""

    def __init__(self, application: Application, *, is_held_here: bool) -> None:
        """Pickles the app. If `is_held_here`, we outlive the server, and keep it in a memfd."""
        data, modules = _pickle(application)
        self.label: Options = {
            "id": os.urandom(8).hex(),
            "path": list(map(os.path.abspath, sys.path)),
            "modules": modules[:_MODULES_MAX],
        }
        if is_held_here and shared_files.can_share():
            file = shared_files.SharedFile()
            weakref.finalize(self, file.close).atexit = False  # Apps may serve on during exit.
            shared_files.write(file.address, [data])
            self.label["file"] = list(file.address)
        elif len(data := zlib.compress(data)) <= _INLINE_BYTES_MAX:
            self.label["data"] = base64.b64encode(data).decode()
        else:
            raise ValueError(
                f"the code and the arguments of {application.deployment.name} take {len(data):,} "
                f"bytes, and a running server takes {_INLINE_BYTES_MAX:,}. Have the constructor "
                "load what is large from a file"
            )


def _pickle(application: Application) -> tuple[bytes, list[str]]:
    """Pickles the app, and the classes that share its ASGI app, so replicas drop their routes."""
    app = _ingress.app_of(application.deployment.func_or_class)
    sharers = [cls for cls in _ingress.decorated if _ingress.app_of(cls) is app]
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        pickler.dump((application, sharers))
    except (TypeError, pickle.PicklingError, RecursionError) as error:
        raise TypeError(
            f"{application.deployment.name} cannot be sent to its replicas: {error}. Its class, "
            "its arguments and the globals that it uses are pickled, so make that object in the "
            "constructor"
        ) from None
    return buffer.getvalue(), list(filter(_travels_by_name, pickler.modules))


def _travels_by_name(name: str) -> bool:
    is_importable = name != "__main__" and getattr(sys.modules.get(name), "__spec__", None)
    return bool(is_importable) and name not in cloudpickle.list_registry_pickle_by_value()


def receive(label: Options) -> Application:
    """Unpickles a script's app. Each replica does so itself, since that runs the user's code."""
    own = [folder for folder in sys.path if folder not in label["path"]]  # From its runtime_env.
    sys.path[:] = dict.fromkeys([*own, *label["path"]])
    boundary.reach(label["modules"])
    if "data" in label:
        application, sharers = pickle.loads(zlib.decompress(base64.b64decode(label["data"])))
    else:
        try:
            data = shared_files.view(tuple(label["file"]))
        except OSError as error:
            raise UserError(f"its script no longer holds its code: {error}") from None
        with data:
            application, sharers = pickle.loads(data)
    _ingress.decorated.extend(sharers)
    assert isinstance(application, Application)
    return application
