"""The spec: what an adapter tells the core, in words that belong to no framework.

It is made in two steps. Reading a target gives a `Manifest` and runs no user code. Then each
`AppManifest` is imported in a process of its own, which describes it as an `App`. That process
stays on as the template of every deployment whose `Template` turns out to equal its own, so a
good guess in the manifest saves a second import, and a bad one costs only time.

`src/spec/spec.c` reads these, and enforces their limits.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

VERSION = 1

REPLICAS_MAX = 1024
MEMBERS_MAX = 64
SLOTS_MAX = 65535
# Requests in one handler at once under `auto_batch`, and rows in one of its batches.
TURNS_MAX = 32


@dataclass(kw_only=True)
class Target:
    """What the user typed."""

    text: str
    arguments: dict[str, Any]  # key=value, or the `args` of a hotdesk.yaml
    app_dir: str  # Absolute; where modules are looked for first.
    has_app_dir: bool = False  # Whether --app-dir chose it.
    name: str | None
    route_prefix: str | None


@dataclass(kw_only=True)
class Template:
    """Everything that is fixed before the user's code is imported."""

    framework: str  # A package in hotdesk.frameworks.
    code: dict[str, Any]  # JSON for that package's `load`; the core only compares it.
    module: str  # Names the import. Apps that agree in this and the environment share one.
    env: dict[str, str] = field(default_factory=dict)
    cpus: float | None = None  # Sizes thread pools. None: an equal share of the cores.
    gpus: float | None = None  # For each replica; 0 hides them all. None: undeclared.
    replicas: int = 1  # Only in a guess: how many are likely to share the cores at first.


@dataclass(frozen=True, kw_only=True)
class Reply:
    """An error that the core answers itself. The core fills in the body's {placeholders}."""

    status: int
    content_type: str = "text/plain; charset=utf-8"
    body: str


# The defaults for every framework. They are Ray Serve's words, which its clients may match.
_NOT_FOUND = Reply(
    status=404, body="Path '{path}' not found. Ping http://.../-/routes for available routes."
)
_TIMEOUT = Reply(status=408, body="Request {request_id} timed out after {float_seconds}s.")
_OVERLOAD = Reply(
    status=503,
    body="Request dropped due to backpressure (num_queued_requests={queued}, "
    "max_queued_requests={max_queued}).",
)


@dataclass(kw_only=True)
class Http:
    """None leaves a setting at hotdesk's default. Flags beat both."""

    host: str | None = None
    port: int | None = None
    keep_alive_s: float | None = None
    # Whether the port opens before the constructors have returned, and holds requests till then.
    opens_early: bool = False
    not_found_reply: Reply = _NOT_FOUND  # For a path that is below no app's route.


@dataclass(kw_only=True)
class Machine:
    """None leaves a setting at hotdesk's default. Flags beat both."""

    cpus: float | None = None
    memory_bytes: int | None = None
    max_wait_s: float | None = None
    admin_host: str | None = None
    admin_port: int | None = None
    agent_port: int | None = None
    max_body_bytes: int | None = None
    api_key_file: str | None = None  # Absolute.
    allowed_origins: str | None = None  # With commas between them.
    log_format: str | None = None


@dataclass(kw_only=True)
class AppManifest:
    name: str
    template: Template


@dataclass(kw_only=True)
class Manifest:
    apps: list[AppManifest]
    http: Http = field(default_factory=Http)
    machine: Machine = field(default_factory=Machine)
    # Whether a config file lists these apps. Those that an earlier one listed are then removed.
    is_file: bool = False


@dataclass(kw_only=True)
class Lane:
    """Requests that share a limit. A deployment's first lane takes what no other lists."""

    slots: int  # How many of them one replica may have unfinished.
    paths: list[str] = field(default_factory=list)  # Exact, and below the app's route prefix.
    # Its code runs through `auto_batch.call`, so with that on it gets at least TURNS_MAX slots.
    takes_turns: bool = False
    is_exempt: bool = False  # From `max_unfinished_requests`, as health probes should be.


@dataclass(kw_only=True)
class Scaling:
    """A fixed count has `min_replicas == max_replicas`, and is not `raisable`."""

    min_replicas: int = 1
    max_replicas: int = 1
    raisable: bool = False  # `--max-replicas` may raise the maximum even if it equals the minimum.
    initial_replicas: int | None = None
    target_ongoing_requests: float = 2
    upscale_delay_s: float = 30
    downscale_delay_s: float | None = None  # None: 600 s awake, and a day parked.
    downscale_to_zero_delay_s: float | None = None
    look_back_period_s: float = 30
    aggregation: Literal["mean", "max", "min"] = "mean"
    upscaling_factor: float = 1
    downscaling_factor: float = 1


@dataclass(kw_only=True)
class Deployment:
    name: str
    template: Template
    lanes: list[Lane]
    scaling: Scaling = field(default_factory=Scaling)
    # Where `template.gpus` is None: sit on one GPU if there is any. Otherwise such a deployment
    # sees them all, and what it puts there counts as another program's.
    takes_any_gpu: bool = False
    gpu_memory_bytes: int | None = None  # On each GPU, in place of what is measured.
    pinned: bool = False
    # Whether a replica may be stopped for another deployment. None: unless the count is fixed.
    evictable: bool | None = None
    replicas_per_process: int = 1
    # Why there cannot be several, and the remedy; None if there can.
    one_per_process_because: str | None = None
    share_weights: bool = False  # Fork after the constructor.
    auto_batch: bool = False
    calls: list[str] = field(default_factory=list)  # Deployments of its app, later in the list.
    # Requests with the same value in this header, and calls with the same `affinity`, favour the
    # replicas that have that among the last `affinity_keys` which they served.
    affinity_header: str | None = None
    affinity_keys: int = 0
    max_queued_requests: int | None = None
    max_unfinished_requests: int | None = None  # Waiting and running, in all lanes together.
    overload_reply: Reply = _OVERLOAD  # Beyond either limit.
    request_timeout_s: float | None = None
    timeout_excludes_replies: bool = False  # Once a reply has started, it may take any time.
    timeout_excludes_calls: bool = False  # The timeout is for HTTP alone, unless a flag sets it.
    timeout_reply: Reply = _TIMEOUT  # {seconds} gives 5, and {float_seconds} gives 5.0.
    repeatable: bool = False  # Every request may run again if its replica dies, not only GETs.
    start_attempts: int = 1  # Failed constructors in a row before the deployment has failed.
    health_check_period_s: float = 10
    health_check_timeout_s: float = 30
    drain_timeout_s: float = 30
    cuts_streams: bool = False  # The user set the drain timeout, so it binds any leaving replica.
    hang_timeout_s: float = 3600
    max_memory_bytes: int | None = None  # A replica that passes either of these is replaced.
    max_requests: int | None = None
    access_log: Literal["text", "json", "off"] = "text"
    runtime_config: str | None = (
        None  # Settings that running replicas can take; see `Service.configure`.
    )


@dataclass(kw_only=True)
class Probe:
    """A GET route that the core answers itself, in plain text, while the app can take requests."""

    path: str  # Below the app's route prefix.
    body: str
    # "ready" needs every deployment of the app, not only the first. "metrics" has for its body
    # what the app's code has recorded with `metrics`. "counts" has a line each for the running
    # and the waiting requests, under the two names in `body`. "own" is left to the app's code.
    # All but "metrics" and "counts" need no API key.
    kind: Literal["alive", "ready", "metrics", "counts", "own"] = "alive"


@dataclass(kw_only=True)
class App:
    route_prefix: str | None  # None: not reachable by HTTP.
    deployments: list[Deployment]  # The first one takes the app's HTTP requests.
    probes: list[Probe] = field(default_factory=list)
    # Its routes are ours, so it cannot itself keep web pages from a loopback port that has no key.
    refuses_other_origins: bool = False
    # Stands for the templates' `code`, less what the rest of this spec says too. An update that
    # leaves it and the app's files as they are need not restart a replica. None: all of `code`.
    identity: str | None = None
