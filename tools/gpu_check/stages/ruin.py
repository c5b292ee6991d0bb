"""A kernel trips an assertion, after which all of its process's CUDA calls fail."""

from tools.gpu_check import _models
from tools.gpu_check._errors import require
from tools.gpu_check._trial import Trial


def run(trial: Trial) -> None:
    model = _models.matrices(100 * _models.MB)
    # There is a seat to spare. With none, the planner may give the idle neighbour's to the
    # replacement, rather than wait for the failed process to exit.
    apps = [_models.app(trial, name, model, num_gpus=0.25) for name in ("victim", "neighbour")]
    with trial.serve(apps) as server:
        neighbour, before = server.ask("/neighbour"), server.ask("/victim")
        # An error that the app swallows leaves the server only the driver to ask.
        for manner, expected in ("swallowed", 200), ("raised", 500):
            status, body = server.get(f"/victim?ruin={manner}")
            require(status == expected, f"the failing request got {status}: {body[:300]}")
            after, took_s = server.ask_timed("/victim")
            trial.record(manner, next_reply_s=took_s)
            trial.check(
                manner,
                after["pid"] != before["pid"] and after["digest"] == before["digest"],
                f"process {before['pid']} had the error, and process {after['pid']} answered next",
            )
            before = after
        now = server.ask("/neighbour")
        trial.check("neighbour", now == neighbour, f"process {neighbour['pid']}, then {now['pid']}")
