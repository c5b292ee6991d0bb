"""What `--auto-batch` gains for many clients of a one-text t5-small handler, and costs for one."""

import json
from collections.abc import Collection

from bench import _peers, _report, _servers, with_and_without
from bench._errors import BenchError
from bench._run import Figure, Run

_NAME = "google-t5/t5-small"
_FOLDER = _peers.ROOT / "build" / "models" / "t5-small"


def _prepare(contenders: Collection[str]) -> None:
    _peers.add_packages("hotdesk", "torch", "transformers")
    from huggingface_hub import snapshot_download

    if not (_FOLDER / "model.safetensors").exists():
        wanted = ["*config.json", "tokenizer.json", "model.safetensors"]
        try:
            snapshot_download(_NAME, local_dir=_FOLDER, allow_patterns=wanted)
        except OSError as error:
            raise BenchError(f"cannot download {_NAME}: {error}") from None


def _work(*flags: str) -> _servers.Work:
    return _servers.Work(
        "translator",
        env={"BENCH_MODEL": str(_FOLDER)},
        target=str(_peers.ROOT / "bench" / "apps" / "translator"),
        flags=["--max-replicas", "1", "--no-gpu", *flags],
    )


def _asker(server: _servers.Server) -> with_and_without.Ask:
    server.first_answer(b'{"inputs": "Hello"}')
    return lambda text: server.post(json.dumps({"inputs": text}).encode())


def _measure(run: Run) -> None:
    with (
        _servers.start("hotdesk", _work()) as plain,
        _servers.start("hotdesk", _work("--auto-batch")) as batched,
    ):
        found = with_and_without.compare(
            _asker(plain), _asker(batched), rounds=1 if run.quick else 3
        )
    if found.wrong_count:
        raise BenchError(f"{found.wrong_count} answers differ")

    def show(title: str, pair: tuple[float, float], scale: int) -> None:
        samples = {"hotdesk": [pair[1] * scale], "unbatched": [pair[0] * scale]}
        _report.table(f"t5-small with --auto-batch, {title}", samples, digits=1)

    show(f"{with_and_without.CLIENTS} clients: requests/s", found.requests_per_s, 1)
    _report.target("the gain, with the same text", found.gain, at_least=with_and_without.GAIN_MIN)
    show("one client: ms", found.latency_s, 1000)
    _report.target(
        "hotdesk / unbatched", found.latency_ratio, at_most=with_and_without.LATENCY_RATIO_MAX
    )


FIGURE = Figure(contenders=["hotdesk"], measure=_measure, prepare=_prepare)
