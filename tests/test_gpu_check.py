"""`./dev gpu-check`: its steps on the simulated driver, and its torch models on the CPU."""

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
