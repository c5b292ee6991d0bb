"""The graphs of Ray 2.0 to 2.8, whose calls are bound ahead of time and made by a `DAGDriver`."""

import asyncio
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hotdesk.frameworks.ray_serve.api import _objects
from hotdesk.frameworks.ray_serve.api._deployment import Application, Deployment


class InputNode:
    """Stands for what the graph is called with, or for an item or an attribute of that."""

    def __init__(self, _path: tuple[tuple[Callable[[Any, Any], Any], Any], ...] = ()) -> None:
        self._path = _path

    def __enter__(self) -> "InputNode":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getitem__(self, key: Any) -> "InputNode":
        return InputNode((*self._path, (operator.getitem, key)))

    def __getattr__(self, name: str) -> "InputNode":
        if name.startswith("_"):
            raise AttributeError(name)
        return InputNode((*self._path, (getattr, name)))

    __iter__ = None  # `__getitem__` alone would make it an endless sequence.

    def _pick(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns this node's value. If the graph got several arguments, the first key picks."""
        path = self._path
        if len(args) == 1 and not kwargs:
            value = args[0]
        elif path:
            key, path = path[0][1], path[1:]
            value = args[key] if isinstance(key, int) else kwargs[key]
        else:
            raise TypeError("this graph uses its input whole, so it takes exactly one argument")
        for follow, key in path:
            value = follow(value, key)
        return value


@dataclass(eq=False)
class Step:
    """One call in a graph. In the DAGDriver's replica, `callee` has become a handle."""

    callee: Any
    method: str
    args: Any
    kwargs: Any


@dataclass(frozen=True)
class Method:
    callee: Application
    name: str

    def bind(self, /, *args: Any, **kwargs: Any) -> Step:
        return Step(self.callee, self.name, args, kwargs)


def _transform(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_transform(item, change) for item in value)
    if type(value) is dict:
        return {key: _transform(item, change) for key, item in value.items()}
    return change(value)


def to_steps(graph: Any) -> Any:
    """Turns each bound function into a `Step`, since its arguments are those of a call."""
    steps: dict[Any, Step] = {}

    def change(node: Any) -> Any:
        if type(node) is Step:
            callee, method, args, kwargs = node.callee, node.method, node.args, node.kwargs
        elif type(node) is Application and not isinstance(node.deployment.func_or_class, type):
            bound: Deployment = node.deployment
            callee = Application(bound.options(init_args=(), init_kwargs={}))
            method, args, kwargs = "__call__", bound.init_args, bound.init_kwargs
        else:
            return node
        if node not in steps:
            steps[node] = Step(callee, method, *_transform((args, kwargs), change))
        return steps[node]

    return _transform(graph, change)


async def run(graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the graph. Each step is called once, as soon as the steps that it needs have ended."""
    if type(graph) is not Step:  # A bound class.
        return await graph.remote(*args, **kwargs)
    tasks: dict[Step, asyncio.Task[Any]] = {}

    def begin(node: Any) -> Any:
        if type(node) is Step and node not in tasks:
            _transform((node.args, node.kwargs), begin)
            tasks[node] = asyncio.create_task(call(node))
        return node

    async def call(step: Step) -> Any:
        needed: list[Any] = []
        _transform((step.args, step.kwargs), needed.append)
        await asyncio.gather(*(tasks[node] for node in needed if type(node) is Step))
        given = [_transform(each, value_of) for each in step.args]
        named = {key: _transform(each, value_of) for key, each in step.kwargs.items()}
        return await step.callee.options(method_name=step.method).remote(*given, **named)

    def value_of(node: Any) -> Any:
        """Wraps a step's result in an ObjectRef. As in Ray, only top-level refs get resolved."""
        if type(node) is Step:
            return _objects.put(tasks[node].result())
        return node._pick(args, kwargs) if type(node) is InputNode else node

    try:
        return await tasks[begin(graph)]
    finally:
        for task in tasks.values():
            task.cancel()
