"""`./dev gpu-check`: its steps on the simulated driver, and its torch models on the CPU."""

import json
import subprocess
import sys

import pytest
from harness import ROOT


def gpu_check(project, *flags, **env):
    command = [sys.executable, "-m", "tools.gpu_check", *flags]
    env = {**project.env, **env}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)


def test_every_step_passes_on_the_simulated_driver(project):
    result = gpu_check(project, "--simulated")
    assert result.returncode == 0, result.stdout + result.stderr
    steps = [line.split()[1] for line in result.stdout.splitlines() if line.startswith("ok")]
    assert steps == ["placement", "placement", "park", "wake", "answers", "ruin", "stop", "threads"]
    assert "Simulated times" in result.stdout


def test_a_driver_that_cannot_park_fails_it(project):
    result = gpu_check(project, "--simulated", SIMGPU_CHECKPOINT="unsupported")
    assert result.returncode == 1
    assert "FAIL  vision was not parked" in result.stdout


@pytest.mark.parametrize("kind", ["vision", "language"])
def test_the_torch_models_repeat_their_answers_on_the_cpu(project, kind):
    arguments = {
        "module": "tools.gpu_check.apps.torch_model",
        "load_s": 0,
        "kind": kind,
        "device": "cpu",
        "layers": 1,
    }
    app = {"target": "tools.gpu_check.apps.served:build", "app_dir": str(ROOT), "args": arguments}
    project.write("hotdesk.yaml", f"apps: [{app}]")
    server = project.serve(".")
    assert server.get().json() == server.get().json()
    assert "out of bounds" in server.get("/?ruin=1").json()["swallowed"]


@pytest.mark.plain
def test_the_batching_step_runs_on_the_cpu(project):
    script = """
        import json, os, sys, time
        from pathlib import Path
        from tools.gpu_check import _batching, _server

        config = Path(sys.argv[1])
        config.write_text(json.dumps({"apps": _batching.apps(".", **json.loads(sys.argv[2]))}))
        server = _server.Server(config, os.environ, time.monotonic() + 300)
        try:
            print(_batching.measure(server, rounds=1))
        finally:
            server.stop()
    """
    shape = {"num_layers": 1, "d_model": 16, "d_kv": 4, "d_ff": 16, "vocab_size": 64}
    settings = json.dumps({"args": {"device": "cpu", "new_tokens": 2, **shape}})
    command = [sys.executable, project.write("step.py", script), project.path / "hotdesk.yaml"]
    env = {**project.env, "PYTHONPATH": str(ROOT)}
    said = subprocess.check_output([*command, settings], env=env, text=True)
    assert "ok    auto-batch" in said and "16 clients, req/s" in said
