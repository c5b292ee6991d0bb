"""Programs that are not ours, such as HAProxy, Helm and a browser."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from harness import ROOT

# No sanitizer, and none of the user's settings.
BARE_ENV = {"PATH": os.defpath}


@functools.cache
def program(name):
    """The path of one that tools/programs.py knows, which is fetched if need be."""
    command = [sys.executable, "-m", "tools.programs", name]
    env = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    return Path(subprocess.check_output(command, cwd=ROOT, env=env, text=True).strip())


def make_certificate(folder, name, key_name):
    """For 127.0.0.1, signed by its own key."""
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key_name]
    command = ["openssl", "req", "-x509", *subject, *key, "-out", name]
    subprocess.run(command, cwd=folder, env=BARE_ENV, check=True, capture_output=True)
