"""A one-text `generate` handler, with `auto_batch` and without."""

import functools
from typing import Any
from urllib.parse import quote

from bench import with_and_without
from tools.gpu_check._trial import Trial

_APPS = "plain", "batched"
_SMALL = {"num_layers": 1, "d_model": 16, "d_kv": 4, "d_ff": 16, "vocab_size": 64, "new_tokens": 2}


def run(trial: Trial) -> None:
    """A missed target is no failure, as in `./dev bench`."""
    arguments = {**_SMALL, "device": "cpu"} if trial.gpu.is_simulated else {"device": "cuda"}
    same = {"target": "tools.gpu_check.apps.generator:build", "args": arguments, "num_gpus": 0.5}
    apps = [
        {"name": name, "route_prefix": f"/{name}", "auto_batch": name == "batched", **same}
        for name in _APPS
    ]
    with trial.serve(apps) as server:

        def ask(app: str, text: str) -> Any:
            return server.ask(f"/{app}?text={quote(text)}")

        plain, batched = (functools.partial(ask, app) for app in _APPS)
        found = with_and_without.compare(plain, batched, rounds=1)
        for name, rate, seconds in zip(_APPS, found.requests_per_s, found.latency_s, strict=True):
            trial.record(name, requests_per_s=rate, one_client_s=seconds)
        trial.record(
            "ratios",
            gain=found.gain,
            gain_target=with_and_without.GAIN_MIN,
            latency=found.latency_ratio,
            latency_target=with_and_without.LATENCY_RATIO_MAX,
        )
        trial.check("answers", not found.wrong_count, f"{found.wrong_count} differ in batches")
        (batching,) = server.deployment("batched")["batching"]
        rows, blocker = batching["largest_rows"], batching["off_because"]
        seen = f"calls ran alone, because {blocker}" if blocker else f"batches had up to {rows}"
        trial.check("merged", rows > 1 and not blocker, seen)
