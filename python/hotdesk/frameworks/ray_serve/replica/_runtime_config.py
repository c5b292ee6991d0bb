"""What of a Serve app can change while its replicas run."""

import dataclasses
import json
from typing import Any

from hotdesk.frameworks.ray_serve.api._copying import copy_of_data
from hotdesk.frameworks.ray_serve.config._plan import Options, Plan, as_pairs, from_pairs

# What a config file can say of a deployment that only the spec, or `reconfigure`, acts on.
_TUNING = {
    *("place", "user_config", "num_replicas", "autoscaling_config", "max_queued_requests"),
    *("graceful_shutdown_timeout_s", "health_check_timeout_s"),
}


def identity(plan: Plan) -> str:
    """For `spec.App.identity`."""
    overrides = [
        {key: each[key] for key in sorted(each.keys() - _TUNING)} for each in plan.overrides
    ]
    rest = dataclasses.replace(
        plan,
        place=None,
        request_timeout_s=None,
        target_capacity=100,
        overrides=[each for each in overrides if each.keys() != {"name"}],
    )
    return json.dumps(rest.to_code())


def encode(options: Options) -> str | None:
    """The runtime config. What is not JSON can come only from the code, so it is None."""
    try:
        return json.dumps(as_pairs(options.get("user_config")))
    except (TypeError, ValueError, RecursionError):
        return None


def user_config(options: Options, runtime_config: str | None) -> Any:
    """A copy of the code's own if that is still the latest, since JSON would lose its types."""
    if runtime_config is None or runtime_config == encode(options):
        return copy_of_data(options.get("user_config"))
    return from_pairs(runtime_config)
