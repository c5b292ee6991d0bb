"""Finds the compiled `hotdesk` program."""

import os
import sys


def find_program() -> str:
    # An editable install keeps built files and sources in different folders.
    for folder in sys.modules["hotdesk"].__path__:
        program = os.path.join(folder, "_bin", "hotdesk")
        if os.path.exists(program):
            return program
    sys.exit("hotdesk: error: this copy has no compiled core. Install it with `pip install .`")
