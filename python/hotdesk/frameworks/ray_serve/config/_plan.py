"""`Plan`: all that is known of one Serve app before its code is imported."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from hotdesk import spec
from hotdesk.base import importing

Options = dict[str, Any]  # Checked against a table of `_options`.

_FOLDER_KEYS = "working_dir", "py_modules"


@dataclass(kw_only=True)
class Plan:
    name: str = "default"
    import_path: str
    app_dir: str
    arguments: dict[Any, Any] = field(default_factory=dict)
    place: str | None = None  # `file:line` of the app in a config file.
    # Says where a script's pickled app is, in place of an import path. See `control._shipping`.
    shipment: Options | None = None
    # Has the key "route_prefix" only if the user set it. Its value is None for no route.
    route: Options = field(default_factory=dict)
    root_path: str = ""
    runtime_env: Options = field(default_factory=dict)
    layers: dict[str, list[str]] = field(default_factory=dict)  # See `_runtime_env.install`.
    # The folders into which the app's first import unpacked its runtime_env archives.
    archives: dict[str, str] = field(default_factory=dict)
    logging_config: Options = field(default_factory=dict)
    overrides: list[Options] = field(default_factory=list)  # Each with "name" and "place".
    request_timeout_s: float = 0  # As in Ray, zero or less means none.
    target_capacity: float = 100
    # The server's own CUDA_VISIBLE_DEVICES. A replica's lists only the GPUs that it was given.
    machine_gpus: str | None = field(default_factory=lambda: os.getenv("CUDA_VISIBLE_DEVICES"))

    def to_code(self) -> dict[str, Any]:
        # The plan goes as a JSON string, since the core's JSON has no numeric keys or infinity.
        return {"import_path": self.import_path, "plan": json.dumps(as_pairs(asdict(self)))}

    @classmethod
    def from_code(cls, code: dict[str, Any]) -> "Plan":
        return cls(**from_pairs(code["plan"]))

    def template(self, env: dict[str, str], actor_options: Options) -> spec.Template:
        return spec.Template(
            framework="ray_serve",
            code=self.to_code(),
            module=self._module(),
            env=env,
            cpus=actor_options.get("num_cpus", 1.0),
            gpus=actor_options.get("num_gpus", 0.0),
        )

    def _module(self) -> str:
        """Returns a key for the import: the module, and the runtime_env folders that affect it."""
        if self.shipment:
            return str(self.shipment["id"])
        actors = [override.get("ray_actor_options") or {} for override in self.overrides]
        envs = [self.runtime_env, *(actor.get("runtime_env") or {} for actor in actors)]
        folders = [(key, env[key]) for env in envs for key in _FOLDER_KEYS if key in env]
        return repr((self.app_dir, importing.split(self.import_path)[0], folders))


def as_pairs(value: Any) -> Any:
    if isinstance(value, dict):
        return {"pairs": [[key, as_pairs(item)] for key, item in value.items()]}
    return [as_pairs(item) for item in value] if isinstance(value, list) else value


def from_pairs(text: str) -> Any:
    return json.loads(text, object_hook=lambda mapping: dict(mapping["pairs"]))
