"""Finds hotdesk's own files, and tells them from a library's and from the user's."""

import os
import sys

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

_STANDARD = os.path.dirname(os.__file__) + os.sep


def is_library(path: str) -> bool:
    """Whether a file is Python's own or installed. An editable copy of hotdesk is neither."""
    return path.startswith(_STANDARD) or "-packages" + os.sep in path


def is_users(path: str) -> bool:
    return not path.startswith((OURS, "<frozen ")) and not is_library(path)


def find_program() -> str:
    """Returns the compiled core. An editable install keeps it apart from the sources."""
    for folder in sys.modules["hotdesk"].__path__:
        program = os.path.join(folder, "_bin", "hotdesk")
        if os.path.exists(program):
            return program
    sys.exit("hotdesk: error: this copy has no compiled core. Install it with `pip install .`")
