"""The handles of Ray before 2.10, whose `remote` leads to an object reference.

Inside a deployment, a result then took two awaits, and today takes one. No object can serve both
styles, so the deployment's own source decides which kind of handle it gets.
"""

import ast
import contextlib
import inspect
import os
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Any

from hotdesk.base import errors
from hotdesk.frameworks.ray_serve.api._handles import Assignment, BaseHandle, DeploymentHandle
from hotdesk.frameworks.ray_serve.api._objects import ObjectRef

_VARIABLE = "RAY_SERVE_ENABLE_NEW_HANDLE_API"
_NEW_NAMES = {"DeploymentHandle", "DeploymentResponse"}
_OLD_NAMES = {"RayServeHandle", "RayServeDeploymentHandle"}


class RayServeSyncHandle(BaseHandle):
    def remote(self, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        if self._route.is_stream:
            raise TypeError("to stream, ask for options(stream=True, use_new_handle_api=True)")
        return ObjectRef(call=self._start(args, kwargs))


class RayServeHandle(BaseHandle):
    def remote(self, /, *args: Any, **kwargs: Any) -> Assignment:
        assignment = Assignment()
        assignment.set_result(RayServeSyncHandle._for_route(self._route).remote(*args, **kwargs))
        return assignment


def kind_for(cls: Any) -> type[BaseHandle]:
    """Returns the kind of handle that a deployment's class was written for."""
    if chosen := os.environ.get(_VARIABLE):
        return RayServeHandle if chosen == "0" else DeploymentHandle
    methods = list(_method_trees(cls))
    nodes = [node for method in methods for node in ast.walk(method)]
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    if names & _OLD_NAMES:
        return RayServeHandle
    awaits_once = any(isinstance(node, ast.Return) and _awaits_remote(node.value) for node in nodes)
    if names & _NEW_NAMES or awaits_once or not any(map(_awaits_twice, methods)):
        return DeploymentHandle
    errors.warn(
        f"{cls.__name__} awaits its calls twice, so it gets the handles of Ray before 2.10. If it "
        f"should get today's, set {_VARIABLE}=1"
    )
    return RayServeHandle


def _method_trees(cls: Any) -> Iterator[ast.AST]:
    """Parses only `__init__` and the methods that use `.remote`, since finding source is slow."""
    for base in getattr(cls, "__mro__", ()):
        for method in filter(inspect.isfunction, vars(base).values()):
            code = getattr(inspect.unwrap(method), "__code__", None)
            if code and (code.co_name == "__init__" or _names_remote(code)):
                with contextlib.suppress(OSError, SyntaxError):
                    yield ast.parse(textwrap.dedent(inspect.getsource(code)))


def _names_remote(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return "remote" in code.co_names or any(map(_names_remote, inner))


def _awaits_twice(method: ast.AST) -> bool:
    """Returns whether the method treats the result of `await x.remote()` as a reference."""
    nodes = list(ast.walk(method))
    references = {
        ast.unparse(target)
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and _awaits_remote(node.value)
        for target in getattr(node, "targets", None) or [node.target]  # type: ignore[union-attr]
    }
    resolved = (each for node in nodes for each in _resolved_by(node))
    return any(_awaits_remote(each) or ast.unparse(each) in references for each in resolved)


def _awaits_remote(node: ast.AST | None) -> bool:
    match node:
        case ast.Await(ast.Call(ast.Attribute(attr="remote"))):
            return True
        case ast.ListComp(item):
            return _awaits_remote(item)
        case ast.List(items):
            return any(map(_awaits_remote, items))
    return False


def _resolved_by(node: ast.AST) -> list[ast.expr]:
    """Returns the expressions that a node awaits, or passes to `ray.get` or `asyncio.gather`."""
    match node:
        case ast.Await(value):
            return [value]
        case ast.Call(ast.Attribute(ast.Name("ray" | "asyncio"), "get" | "gather"), arguments):
            unstarred = [
                each.value if isinstance(each, ast.Starred) else each for each in arguments
            ]
            return [item for each in unstarred for item in getattr(each, "elts", [each])]
    return []
