"""From nested `.bind()`s to a list of deployments that know each other by name."""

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

# These lead from any object to all of the program.
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.FrameType)


@dataclass(frozen=True)
class Node:
    deployment: Deployment  # Its name is unique. Its arguments still hold `Application`s.
    callees: dict[Application, str]
    holders: list[Any]  # The objects among its arguments that lead to those.

    @property
    def calls(self) -> list[str]:
        return list(self.callees.values())

    def with_handles(self, handle_for: Callable[[str], Any]) -> Deployment:
        """Only the holders are copied, so a model among the arguments stays shared."""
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
    """The ingress comes first, and each caller before its callees."""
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
        # As in Ray, callees are named first.
        choices = (
            f"{bound.name}_{number}" if number else bound.name for number in itertools.count()
        )
        name = names[application] = next(choice for choice in choices if choice not in nodes)
        nodes[name] = Node(bound.options(name=name), callees, holders)
        return name

    visit(ingress)
    return dict(reversed(nodes.items()))


def _search(bound: Deployment) -> tuple[list[Application], list[Any]]:
    """The apps among its arguments, in order, and their holders. Linear in the objects there."""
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
    rising: list[Any] = list(found)
    while rising:
        for parent in parents[id(rising.pop())]:
            if parent is not None and id(parent) not in holders:
                holders[id(parent)] = parent
                rising.append(parent)
    return found, list(holders.values())


def _parts_of(value: Any) -> Iterable[Any]:
    return value if type(value) in (list, tuple) else gc.get_referents(value)
