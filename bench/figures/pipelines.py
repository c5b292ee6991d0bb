"""`hf:MODEL` under many clients, beside a loop with no server and beside peers that batch."""

import json
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench import _chart, _peers, _report, _wrk
from bench._errors import BenchError
from bench._run import Figure, Run
from bench._servers import Server, Work
from bench.apps.stock import work

_MODELS = {
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
}
_CLIENTS = 64
_BODIES = [json.dumps({"inputs": text}).encode() for text in work.texts(4 * _CLIENTS)]


def _folder(title: str) -> Path:
    return _peers.ROOT / "build" / "models" / f"stock-{title}"


def _prepare(contenders: Collection[str]) -> None:
    for name in contenders:
        _peers.add_packages(name, "torch", "transformers")
    _peers.add_packages("hotdesk", "sentence-transformers")
    from huggingface_hub import snapshot_download

    for title, name in _MODELS.items():
        if not (_folder(title) / "model.safetensors").exists():
            wanted = ["*.json", "*.md", "*.txt", "model.safetensors"]
            try:
                snapshot_download(name, local_dir=_folder(title), allow_patterns=wanted)
            except OSError as error:
                raise BenchError(f"cannot download {name}: {error}") from None


def _loop(env: dict[str, str], seconds: int) -> dict[str, float]:
    command = [sys.executable, "-m", "bench.apps.stock.loop", str(_CLIENTS), str(seconds)]
    said = subprocess.check_output(command, env=env, cwd=_peers.ROOT, stderr=subprocess.DEVNULL)
    return {"rate": float(said)}


def _measure(run: Run) -> None:
    seconds = 8 if run.quick else 15  # A batch can take a second, and only whole ones count.

    def load(server: Server, _round: int) -> dict[str, float]:
        server.first_answer(_BODIES[0])
        with ThreadPoolExecutor(_CLIENTS) as clients:  # The first batches are checked.
            list(clients.map(server.post, _BODIES))
        return {
            "rate": _wrk.requests_per_s(server, *_BODIES, connections=_CLIENTS, seconds=seconds)
        }

    for title in _MODELS:
        env = {"BENCH_MODEL": str(_folder(title))}
        target, flags = f"hf:{_folder(title)}", ["--max-replicas", "1", "--no-gpu"]
        stock = Work("stock", env=env, target=target, flags=flags)
        rates = run.sample(stock, load, no_server=partial(_loop, env, seconds))["rate"]

        _report.table(f"{title}, {_CLIENTS} clients with one text each: requests/s", rates)
        ours = _report.of(rates, "hotdesk")
        for name, least in ("no server", 0.9), ("litserve", 1), ("ray", 1):
            _report.target(f"hotdesk / {name}", ours / _report.of(rates, name), at_least=least)
        _chart.add(f"{title}, batched", rates, is_rate=True, among=["litserve", "ray"])


FIGURE = Figure(contenders=["hotdesk", "litserve", "ray"], measure=_measure, prepare=_prepare)
