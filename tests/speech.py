"""Real speech for the tests, from Debian's flite and espeak-ng."""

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


def say_in_german(text):
    """The bytes of a 16-bit WAV file."""
    espeak = program("espeak-ng")
    unpacked = espeak.parent.glob("espeak-ng-files/usr/lib/*/espeak-ng-data")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "speech.wav")
        command = [espeak, *(f"--path={data.parent}" for data in unpacked), "-vde", "-s130"]
        subprocess.run([*command, "-w", file, text], env=BARE_ENV, check=True)
        return file.read_bytes()
