"""The reader's half of the adapter: from a target to a manifest, running no user code."""

import os
import re

from hotdesk import spec
from hotdesk.base import importing
from hotdesk.frameworks.ray_serve.config import _runtime_env
from hotdesk.frameworks.ray_serve.config._plan import Plan

_MODULES_PEEKED_MAX = 16

_DEFINES_DEPLOYMENT = re.compile(r"\bserve\.deployment\b|@deployment\b")
_IMPORTED = re.compile(r"^(?:from|import) +(\w[\w.]*)", re.MULTILINE)
_COMPUTED_OPTIONS = re.compile(
    r"ray_actor_options\b(?!\s*=\s*(\{[^*}]*\}|dict\(\s*\w+=[^*)]*\)))"
    r"|\b(deployment|options)\(([^()]|\([^()]*\))*\*\*"
)


def read(target: spec.Target) -> spec.Manifest:
    if os.path.exists(target.text):
        from hotdesk.frameworks.ray_serve.config import (
            _serve_config,  # It imports yaml, which is slow.
        )

        plans, http = _serve_config.read(target)
    else:
        plans, http = [_plan_for(target)], spec.Http()
    http.opens_early = True
    apps = [spec.AppManifest(name=plan.name, template=_guess_template(plan)) for plan in plans]
    return spec.Manifest(apps=apps, http=http, is_file=os.path.exists(target.text))


def template_for(target: spec.Target) -> spec.Template:
    """The likely template of a `module:attribute` target."""
    return _guess_template(_plan_for(target))


def _plan_for(target: spec.Target) -> Plan:
    return Plan(
        name=target.name or "default",
        import_path=target.text,
        app_dir=target.app_dir,
        arguments=target.arguments,
        route={} if target.route_prefix is None else {"route_prefix": target.route_prefix},
    )


def _guess_template(plan: Plan) -> spec.Template:
    """Code often asks for a GPU only if it sees one, so GPUs are hidden only when it cannot be."""
    _runtime_env.install(plan)
    env = _runtime_env.variables(plan, _runtime_env.before_import(plan))
    for override in plan.overrides:
        if (actor := override.get("ray_actor_options")) is not None:
            return plan.template(env, actor.get("num_cpus", 1.0), actor.get("num_gpus", 0.0))
    source = _peek(plan)
    cpus, gpus = _amount(source, "num_cpus", 1.0), _amount(source, "num_gpus", 0.0)
    if not gpus and (_COMPUTED_OPTIONS.search(source) or not _DEFINES_DEPLOYMENT.search(source)):
        gpus = None
    return plan.template(env, 1.0 if cpus is None else cpus, gpus)


def _peek(plan: Plan) -> str:
    """The module's text, and that of the user's modules which it may take a deployment from."""
    source = importing.peek(plan.import_path, plan.app_dir)
    modules = _IMPORTED.findall(source)[:_MODULES_PEEKED_MAX]
    imported = (importing.peek(f"{module}:_", plan.app_dir) for module in modules)
    return "\n".join([source, *filter(_DEFINES_DEPLOYMENT.search, imported)])


def _amount(source: str, key: str, default: float) -> float | None:
    """The one number that the source gives for the key; None if it gives several, or a formula."""
    written = set(re.findall(rf"""\b{key}\b(?:["']?\s*[:=]\s*(\d*\.?\d+)\s*[,}})])?""", source))
    if not written:
        return default
    return float(written.pop()) if len(written) == 1 and "" not in written else None
