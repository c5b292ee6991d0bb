"""The parts of a Serve app that can change while its replicas run."""

import dataclasses
import json
from typing import Any

from hotdesk.frameworks.ray_serve.api._copying import copy_of_data
from hotdesk.frameworks.ray_serve.config._plan import Options, Plan, as_pairs, from_pairs

# A config file's deployment options that need no restart: the core or `reconfigure` applies them.
_IN_PLACE = {
    *("place", "user_config", "num_replicas", "autoscaling_config", "max_queued_requests"),
    *("graceful_shutdown_timeout_s", "health_check_timeout_s"),
}


def identity(plan: Plan) -> str:
    """Returns `spec.App.identity`: the plan, without what can change in place."""
    overrides = [
        {key: each[key] for key in sorted(each.keys() - _IN_PLACE)} for each in plan.overrides
    ]
    rest = dataclasses.replace(
        plan,
        place=None,
        request_timeout_s=0,
        target_capacity=100,
        overrides=[each for each in overrides if each.keys() != {"name"}],
    )
    return json.dumps(rest.to_code())


def encode(options: Options) -> str | None:
    """Returns user_config as JSON, or None if it is not JSON, and so came from the code."""
    try:
        return json.dumps(as_pairs(options.get("user_config")))
    except (TypeError, ValueError, RecursionError):
        return None


def user_config(options: Options, runtime_config: str | None) -> Any:
    """Returns the latest user_config. If unchanged, copies the original, as JSON loses types."""
    if runtime_config is None or runtime_config == encode(options):
        return copy_of_data(options.get("user_config"))
    return from_pairs(runtime_config)
