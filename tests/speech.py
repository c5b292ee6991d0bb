"""Real speech for the tests, from Debian's flite."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from harness import ROOT

_FOLDER = ROOT / "build" / "flite"


def say(text, voice="slt"):
    """The bytes of a 16-bit WAV file. The voice `slt` has 16,000 samples a second, `kal` 8,000."""
    unpack = [sys.executable, ROOT / "tools/debian.py", _FOLDER, "flite", "libflite1", "libasound2"]
    _FOLDER.mkdir(parents=True, exist_ok=True)
    subprocess.run(["flock", _FOLDER, *unpack], check=True)
    libraries = _FOLDER / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "speech.wav")
        subprocess.run(
            [_FOLDER / "usr/bin/flite", "-voice", voice, "-t", text, "-o", file],
            env={"PATH": os.defpath, "LD_LIBRARY_PATH": str(libraries)},
            check=True,
        )
        return file.read_bytes()
