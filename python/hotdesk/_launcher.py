"""The `hotdesk` command: becomes the C program, and tells it which Python is the user's."""

import os
import sys

import hotdesk


def find_program() -> str:
    # An editable install keeps built files and sources in different folders.
    for folder in hotdesk.__path__:
        program = os.path.join(folder, "_bin", "hotdesk")
        if os.path.exists(program):
            return program
    sys.exit("hotdesk: error: this copy has no compiled core. Install it with `pip install .`")


def _find_script(words: list[str]) -> str | None:
    """The first word that would be a script, were it the target. The C program knows if it is."""
    for word in words:
        if word == "-m":
            return word
        if word.endswith(".py") and not word.startswith("-"):
            from hotdesk import frameworks

            return word if frameworks.is_script(word) else None
    return None


def main() -> None:
    environment = {**os.environ, "_HOTDESK_PYTHON": sys.executable}
    if script := _find_script(sys.argv[2:]):
        environment["_HOTDESK_SCRIPT"] = script
    os.execve(find_program(), ["hotdesk", *sys.argv[1:]], environment)
