"""What the file says of one app, and how that changes what the app's adapter makes of it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hotdesk import spec
from hotdesk.base.errors import UserError, warn
from hotdesk.spec.adapter import Code, Lifecycle, Replica, WrongFramework

Settings = dict[str, Any]  # Checked against `_keys.DEPLOYMENT`.

_CODE_KEY = "hotdesk.yaml"


@dataclass(kw_only=True)
class Overrides:
    env: dict[str, str]
    access_log: Any  # The spec's words for it, or "on", or None.
    for_all: Settings
    place: str  # `file:line` of the app.
    by_name: dict[str, Settings] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)

    def settings(self, deployment: str) -> Settings:
        return {**self.for_all, **self.by_name.get(deployment, {})}

    def guess(self, template: spec.Template) -> spec.Template:
        """The first deployment that the file names is the likeliest to keep the first import."""
        settings = self.settings(next(iter(self.by_name), ""))
        replicas = settings.get("replicas") or settings.get("min_replicas") or template.replicas
        return replace(self._template(template, settings), replicas=replicas)

    def apply(self, app: spec.App) -> spec.App:
        names = [deployment.name for deployment in app.deployments]
        for name in self.by_name:
            if name not in names:
                from hotdesk.config.checks import suggest

                raise UserError(
                    f"{self.places[name]}: this app has no deployment {name!r}. "
                    f"{suggest(name, names)}"
                )
        return replace(app, deployments=[self._deployment(each) for each in app.deployments])

    def _template(self, template: spec.Template, settings: Settings) -> spec.Template:
        return spec.Template(
            framework=template.framework,
            code={**template.code, _CODE_KEY: asdict(self)},
            module=template.module,
            env={**template.env, **self.env},
            cpus=settings.get("num_cpus", template.cpus),
            gpus=settings.get("num_gpus", template.gpus),
        )

    def _deployment(self, old: spec.Deployment) -> spec.Deployment:
        settings = self.settings(old.name)
        new = replace(old, template=self._template(old.template, settings))
        for each in self.for_all, self.by_name.get(old.name, {}):
            new.scaling = _scaling(new.scaling, each)
        new.pinned = settings.get("pinned", old.pinned)
        new.evictable = settings.get("evictable", old.evictable)
        new.replicas_per_process = settings.get("replicas_per_process", old.replicas_per_process)
        new.share_weights = settings.get("share_weights", old.share_weights)
        new.auto_batch = settings.get("auto_batch", old.auto_batch)
        new.repeatable = bool(settings.get("retries", old.repeatable))
        new.request_timeout_s = settings.get("request_timeout_s", old.request_timeout_s)
        new.timeout_excludes_calls = (
            old.timeout_excludes_calls and "request_timeout_s" not in settings
        )
        new.drain_timeout_s = settings.get("drain_timeout_s", old.drain_timeout_s)
        new.cuts_streams = old.cuts_streams or "drain_timeout_s" in settings
        new.hang_timeout_s = settings.get("hang_timeout_s", old.hang_timeout_s)
        new.max_memory_bytes = settings.get("max_memory", old.max_memory_bytes)
        new.max_requests = settings.get("max_requests", old.max_requests)
        if (queued := settings.get("max_queued_requests")) is not None:
            new.max_queued_requests = None if queued < 0 else queued
        if self.access_log not in (None, "on"):
            new.access_log = self.access_log
        elif self.access_log == "on" and old.access_log == "off":
            new.access_log = "text"

        if slots := settings.get("max_ongoing_requests"):
            # As with the flag: a lane with paths has a limit that the framework's code relies on.
            new.lanes = [lane if lane.paths else spec.Lane(slots=slots) for lane in old.lanes]
            if fixed := [lane for lane in old.lanes if lane.paths and not lane.is_exempt]:
                why = f"Its framework fixes that at {fixed[-1].slots}; raise replicas instead"
                self._ignore("max_ongoing_requests", old.name, why)
        if "gpu_memory" in settings:
            new.gpu_memory_bytes, new.takes_any_gpu = settings["gpu_memory"], True
            if new.template.gpus == 0:
                self._ignore("gpu_memory", old.name, "It has no GPU; give it num_gpus")
        return new

    def _ignore(self, key: str, deployment: str, why: str) -> None:
        place = self.places[deployment] if key in self.by_name.get(deployment, ()) else self.place
        warn(f"{place}: ignoring {key} for {deployment}. {why}")


def _scaling(old: spec.Scaling, settings: Settings) -> spec.Scaling:
    """A bound that is set pushes the other along, if it must."""
    least = settings.get("replicas", settings.get("min_replicas"))
    most = settings.get("replicas", settings.get("max_replicas"))
    if most is None:
        most = max(old.max_replicas, least or 0)
    if least is None:
        least = min(old.min_replicas, most)
    same = "target_ongoing_requests", "upscale_delay_s", "downscale_delay_s"
    new = replace(old, **{key: settings[key] for key in same if key in settings})
    new.min_replicas, new.max_replicas = least, most
    new.raisable = old.raisable and "replicas" not in settings
    if old.initial_replicas is not None:
        new.initial_replicas = min(max(old.initial_replicas, least), most)
    return new


@dataclass(frozen=True)
class _OverriddenCode:
    code: Code
    overrides: Overrides

    def describe(self) -> spec.App:
        return self.overrides.apply(self.code.describe())

    def construct(self, replica: Replica) -> Lifecycle:
        settings = self.overrides.settings(replica.deployment)
        return self.code.construct(replace(replica, overrides=settings))

    def construct_once(self, stand_in: Replica) -> Code:
        settings = self.overrides.settings(stand_in.deployment)
        return replace(self, code=self.code.construct_once(replace(stand_in, overrides=settings)))


def strip(code: dict[str, Any]) -> dict[str, Any]:
    """The code as its adapter wrote it."""
    return {key: code[key] for key in code if key != _CODE_KEY}


def load(adapters_load: Callable[[dict[str, Any]], Code], code: dict[str, Any]) -> Code:
    """Stands between the worker and an adapter, if the code came from a hotdesk.yaml."""
    if _CODE_KEY not in code:
        return adapters_load(code)
    overrides = Overrides(**code[_CODE_KEY])
    try:
        loaded = adapters_load(strip(code))
    except WrongFramework as wrong:
        raise WrongFramework(overrides.guess(wrong.template)) from None
    return _OverriddenCode(loaded, overrides)
