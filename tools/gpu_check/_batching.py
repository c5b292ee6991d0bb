"""A one-text `generate` handler, with `auto_batch` and without."""

import functools
from typing import Any
from urllib.parse import quote

from bench import with_and_without
from tools.gpu_check._report import passed, require
from tools.gpu_check._server import Server

_APPS = "plain", "batched"


def apps(app_dir: str, **settings: object) -> list[dict[str, object]]:
    same = {"target": "tools.gpu_check.apps.generator:build", "app_dir": app_dir, **settings}
    return [
        {"name": name, "route_prefix": f"/{name}", "auto_batch": name == "batched", **same}
        for name in _APPS
    ]


def measure(server: Server, *, rounds: int) -> str:
    """Returns the table. A missed target is no failure, as in `./dev bench`."""

    def ask(app: str, text: str) -> Any:
        return server.ask(f"/{app}?text={quote(text)}")

    server.wait_until_ready()
    plain, batched = (functools.partial(ask, app) for app in _APPS)
    found = with_and_without.compare(plain, batched, rounds=rounds)
    require(not found.wrong_count, f"{found.wrong_count} answers differ under auto_batch")
    (tally,) = server.deployment("batched")["batching"]
    require(not tally["off_because"], f"calls ran alone, because {tally['off_because']}")
    require(tally["largest_rows"] > 1, "no calls were merged")
    passed("auto-batch", f"batches of up to {tally['largest_rows']} give the same tokens")

    rows = [
        ("", "without", "with", "ratio", "target"),
        (
            f"{with_and_without.CLIENTS} clients, req/s",
            *(f"{rate:.1f}" for rate in found.requests_per_s),
            f"{found.gain:.2f}",
            f"at least {with_and_without.GAIN_MIN}",
        ),
        (
            "one client, ms",
            *(f"{seconds * 1000:.1f}" for seconds in found.latency_s),
            f"{found.latency_ratio:.3f}",
            f"at most {with_and_without.LATENCY_RATIO_MAX}",
        ),
    ]
    return "\n".join("".join(f"{cell:>19}" for cell in row) for row in rows)
