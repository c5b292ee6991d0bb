"""The handles of Ray before 2.10, whose `remote` leads to an object reference.

In a deployment that took two awaits, where today's takes one. No object can serve both, so the
deployment's own source decides which kind it is given.
"""

import ast
import inspect
import os
import textwrap
from collections.abc import Iterator
from typing import Any

from hotdesk.frameworks.ray_serve._handles import Assignment, BaseHandle, DeploymentHandle
from hotdesk.frameworks.ray_serve._objects import ObjectRef

_OLD_NAMES = {"RayServeHandle", "RayServeDeploymentHandle"}


class RayServeSyncHandle(BaseHandle):
    def remote(self, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        if self._route.is_stream:
            raise TypeError("to stream, ask for options(stream=True, use_new_handle_api=True)")
        return ObjectRef(call=self._start(args, kwargs))


class RayServeHandle(BaseHandle):
    def remote(self, /, *args: Any, **kwargs: Any) -> Assignment:
        assignment = Assignment()
        assignment.set_result(RayServeSyncHandle._on(self._route).remote(*args, **kwargs))
        return assignment


def kind_for(cls: Any) -> type[BaseHandle]:
    """The handle that a deployment's class was written for."""
    if chosen := os.environ.get("RAY_SERVE_ENABLE_NEW_HANDLE_API"):
        return RayServeHandle if chosen == "0" else DeploymentHandle
    return RayServeHandle if any(map(_is_old, _method_trees(cls))) else DeploymentHandle


def _method_trees(cls: Any) -> Iterator[ast.AST]:
    for base in getattr(cls, "__mro__", ()):
        for member in filter(inspect.isfunction, vars(base).values()):
            try:
                yield ast.parse(textwrap.dedent(inspect.getsource(member)))
            except (OSError, SyntaxError, TypeError):
                continue


def _is_old(method: ast.AST) -> bool:
    """Whether it names an old handle, or takes what an awaited `remote` gave for a reference."""
    nodes = list(ast.walk(method))
    references = {
        ast.unparse(target)
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and _awaits_remote(node.value)
        for target in getattr(node, "targets", None) or [node.target]  # type: ignore[union-attr]
    }
    return any(
        getattr(node, "id", None) in _OLD_NAMES
        or any(
            _awaits_remote(each) or ast.unparse(each) in references for each in _resolved_by(node)
        )
        for node in nodes
    )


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
    """The expressions that this one treats as references."""
    match node:
        case ast.Await(value):
            return [value]
        case ast.Call(ast.Attribute(ast.Name("ray" | "asyncio"), "get" | "gather"), arguments):
            unstarred = [
                each.value if isinstance(each, ast.Starred) else each for each in arguments
            ]
            return [item for each in unstarred for item in getattr(each, "elts", [each])]
    return []
