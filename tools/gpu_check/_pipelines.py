"""`hf:` models under many clients, beside a loop that batches by hand with no server."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from bench.apps.stock.work import WORDS
from tools.gpu_check._report import require
from tools.gpu_check._server import Server

MODELS = "DistilBERT", "MiniLM"
_CLIENTS = 64
_STEP_S = 1.5


def apps(folder: Path, **settings: object) -> list[dict[str, object]]:
    _python("tools.gpu_check.apps.stock", str(folder), env=os.environ)
    return [
        {"target": f"hf:{folder / name}", "route_prefix": f"/{name}", "replicas": 1, **settings}
        for name in MODELS
    ]


def measure(server: Server, folder: Path, env: Mapping[str, str]) -> str:
    """Returns the table. `env` chooses the loop's device. A missed target is no failure."""
    server.wait_until_ready()
    rows = [("requests/s", "no server", "hotdesk", "ratio", "target")]
    for name in MODELS:
        flags = [
            f"--port={server.port}",
            f"--path=/{name}",
            f"--data={json.dumps({'inputs': WORDS})}",
        ]
        flags += [f"--step={_STEP_S}", f"--max-clients={_CLIENTS}", "--json"]
        steps = json.loads(_python("hotdesk", "bench", *flags, env=env))["steps"]
        require(not steps[-1]["failures"], f"requests to {name} failed")
        ours = max(step["requests_per_s"] for step in steps)

        loop_env = {**env, "BENCH_MODEL": str(folder / name), "BENCH_TEXT": WORDS}
        best = float(_python("bench.apps.stock.loop", str(_CLIENTS), str(_STEP_S), env=loop_env))
        rows.append((name, f"{best:.0f}", f"{ours:.0f}", f"{ours / best:.2f}", "at least 0.9"))
    return "\n".join("".join(f"{cell:>14}" for cell in row) for row in rows)


def _python(module: str, *arguments: str, env: Mapping[str, str]) -> str:
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    require(done.returncode == 0, f"{module} failed: {done.stderr[-2000:]}")
    return done.stdout
