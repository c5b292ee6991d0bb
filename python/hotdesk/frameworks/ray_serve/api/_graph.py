"""Flattens nested `.bind()`s into a list of deployments that refer to each other by name."""

import copy
import gc
import itertools
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from hotdesk.base.errors import UserError
from hotdesk.frameworks.ray_serve.api._deployment import Application, Deployment

DEPLOYMENTS_MAX = 256

# The search for nested `.bind()`s skips these types, since they refer to most of the program.
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.FrameType)


@dataclass(frozen=True)
class Node:
    deployment: Deployment  # Its name is unique. Its arguments still hold `Application`s.
    callees: dict[Application, str]
    holders: list[Any]  # The objects in its arguments that contain a callee, at any depth.

    def with_handles(self, handle_for: Callable[[str], Any]) -> Deployment:
        """Replaces bound deployments with handles. Objects that contain none are not copied."""
        if not self.callees:
            return self.deployment
        memo = {id(part): part for holder in self.holders for part in _parts_of(holder)}
        for holder in self.holders:
            memo.pop(id(holder), None)
        memo.update({id(callee): handle_for(name) for callee, name in self.callees.items()})
        args = copy.deepcopy(self.deployment.init_args, memo)
        kwargs = copy.deepcopy(self.deployment.init_kwargs, memo)
        return self.deployment.options(init_args=args, init_kwargs=kwargs)


def flatten(ingress: Application) -> dict[str, Node]:
    """Returns the nodes by name: the ingress first, and each caller before its callees."""
    names: dict[Application, str] = {}
    nodes: dict[str, Node] = {}
    begun: set[Application] = set()

    def visit(application: Application) -> str:
        if application in names:
            return names[application]
        bound = application.deployment
        if application in begun:
            raise UserError(
                f"{bound.name} is among its own arguments. Use serve.get_deployment_handle()"
            )
        begun.add(application)
        if len(begun) > DEPLOYMENTS_MAX:
            raise UserError(f"an app may have {DEPLOYMENTS_MAX} deployments. Split it in several")
        found, holders = _search(bound)
        callees = {callee: visit(callee) for callee in found}
        # A repeated name gets a suffix. As in Ray, callees choose before their caller.
        choices = (
            f"{bound.name}_{number}" if number else bound.name for number in itertools.count()
        )
        name = names[application] = next(choice for choice in choices if choice not in nodes)
        nodes[name] = Node(bound.options(name=name), callees, holders)
        return name

    visit(ingress)
    return dict(reversed(nodes.items()))


def _search(bound: Deployment) -> tuple[list[Application], list[Any]]:
    """Returns the apps in `bound`'s arguments, in order, and their containers, in linear time."""
    root = bound.init_args, bound.init_kwargs
    found: list[Application] = []
    parents: dict[int, list[Any]] = {}
    waiting: list[tuple[Any, Any]] = [(root, None)]
    while waiting:
        value, parent = waiting.pop()
        is_new = id(value) not in parents
        parents.setdefault(id(value), []).append(parent)
        if is_new and type(value) is Application:
            found.append(value)
        elif is_new and not issubclass(type(value), _NOT_DATA):
            waiting += reversed([(part, value) for part in _parts_of(value) if gc.is_tracked(part)])

    holders: dict[int, Any] = {}
    children: list[Any] = list(found)
    while children:
        for parent in parents[id(children.pop())]:
            if parent is not None and id(parent) not in holders:
                holders[id(parent)] = parent
                children.append(parent)
    return found, list(holders.values())


def _parts_of(value: Any) -> Iterable[Any]:
    return value if type(value) in (list, tuple) else gc.get_referents(value)
