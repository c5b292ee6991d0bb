"""Turns a target into a manifest, with a guess at each template. It runs no user code."""

import ast
import os
from collections.abc import Iterator

from hotdesk import spec
from hotdesk.base import importing, python_source
from hotdesk.base.errors import UserError
from hotdesk.frameworks.ray_serve.config import _runtime_env
from hotdesk.frameworks.ray_serve.config._plan import Plan

_MODULES_PEEKED_MAX = 16


def read(target: spec.Target) -> spec.Manifest:
    if os.path.exists(target.text):
        from hotdesk.frameworks.ray_serve.config import _serve_config  # Slow: it imports yaml.

        plans, http = _serve_config.read(target)
    else:
        plans, http = [Plan(import_path=target.text, app_dir=target.app_dir)], spec.Http()
    if len(plans) > 1 and (target.name or target.route_prefix or target.arguments):
        raise UserError(
            f"{target.text} has {len(plans)} apps, but a name, a route prefix or arguments are "
            "for one. Set name, route_prefix and args in that file"
        )
    plans[0].name = target.name or plans[0].name
    plans[0].arguments.update(target.arguments)
    if target.route_prefix:
        plans[0].route = {"route_prefix": target.route_prefix}
    http.opens_early = True
    apps = [spec.AppManifest(name=plan.name, template=_guess_template(plan)) for plan in plans]
    return spec.Manifest(apps=apps, http=http, is_file=os.path.exists(target.text))


def _guess_template(plan: Plan) -> spec.Template:
    """Guesses the template. Hides GPUs only if surely unwanted: apps often ask if they see one."""
    _runtime_env.install(plan)
    env = _runtime_env.variables(plan, _runtime_env.before_import(plan))
    for override in plan.overrides:
        if (actor := override.get("ray_actor_options")) is not None:
            return plan.template(env, actor)
    trees = _peek(plan)
    nodes = [node for tree in trees for node in ast.walk(tree)]
    cpus, gpus = _amount(nodes, "num_cpus", 1.0), _amount(nodes, "num_gpus", 0.0)
    if not gpus and (_computes_options(nodes) or not any(map(_defines_deployment, trees))):
        gpus = None
    return plan.template(env, {"num_cpus": 1.0 if cpus is None else cpus, "num_gpus": gpus})


def _peek(plan: Plan) -> list[ast.Module]:
    """Parses the app's module, and the user's modules that it may take a deployment from."""
    tree = importing.peek(plan.import_path, plan.app_dir)
    names = (name for name in python_source.imported_names(tree) if not name.startswith("."))
    modules = (module for name in names for module in (name, name.rpartition(".")[0]) if module)
    paths = dict.fromkeys(filter(None, (importing.find_file(m, plan.app_dir) for m in modules)))
    others = (
        python_source.read(p, containing="deployment") for p in [*paths][:_MODULES_PEEKED_MAX]
    )
    return [tree, *filter(_defines_deployment, others)]


def _defines_deployment(tree: ast.Module) -> bool:
    names = python_source.decorators(tree) | python_source.calls(tree)
    return "deployment" in names or any(name.endswith("serve.deployment") for name in names)


def _values_of(key: str, nodes: list[ast.AST]) -> Iterator[ast.expr | None]:
    """Yields what each `key=...` or `{"key": ...}` gives, and None for any other use of the key."""
    dicts = (node for node in nodes if isinstance(node, ast.Dict))
    entries = {k: v for each in dicts for k, v in zip(each.keys, each.values, strict=True)}
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg == key:
            yield node.value
        elif isinstance(node, ast.Constant) and node.value == key:
            yield entries.get(node)
        elif key in (getattr(node, "id", None), getattr(node, "attr", None)):
            yield None


def _amount(nodes: list[ast.AST], key: str, default: float) -> float | None:
    """Returns the one number that the source gives for the key; None for several, or a formula."""
    given = {getattr(v, "value", None) for v in _values_of(key, nodes)} or {default}
    return float(only) if isinstance(only := given.pop(), int | float) and not given else None


def _computes_options(nodes: list[ast.AST]) -> bool:
    """Returns whether some `ray_actor_options` may have keys that the source does not show."""

    def has_stars(call: ast.Call) -> bool:
        return any(keyword.arg is None for keyword in call.keywords)

    def is_spelt_out(value: ast.expr | None) -> bool:
        if isinstance(value, ast.Call) and python_source.dotted_name(value) == "dict":
            return not (value.args or has_stars(value))
        return isinstance(value, ast.Dict) and None not in value.keys

    starred = (node for node in nodes if isinstance(node, ast.Call) and has_stars(node))
    return not all(map(is_spelt_out, _values_of("ray_actor_options", nodes))) or any(
        python_source.dotted_name(call).endswith(("deployment", "options")) for call in starred
    )
