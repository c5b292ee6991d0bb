"""Real speech for the tests, from Debian's flite."""

import subprocess
import tempfile
from pathlib import Path

from programs import BARE_ENV, program


def say(text, voice="slt"):
    """The bytes of a 16-bit WAV file. The voice `slt` has 16,000 samples a second, `kal` 8,000."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "speech.wav")
        command = [program("flite"), "-voice", voice, "-t", text, "-o", file]
        subprocess.run(command, env=BARE_ENV, check=True)
        return file.read_bytes()
