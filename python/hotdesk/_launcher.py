"""The `hotdesk` command: becomes the C program, and tells it which Python is the user's."""

import os
import sys

import hotdesk


def main() -> None:
    # An editable install keeps built files and sources in different folders.
    for folder in hotdesk.__path__:
        program = os.path.join(folder, "_bin", "hotdesk")
        if os.path.exists(program):
            environment = {**os.environ, "_HOTDESK_PYTHON": sys.executable}
            os.execve(program, ["hotdesk", *sys.argv[1:]], environment)
    sys.exit("hotdesk: error: this copy has no compiled core. Install it with `pip install .`")
