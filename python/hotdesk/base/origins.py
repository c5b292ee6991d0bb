"""Tells by a file's path whose code it is: hotdesk's, a library's or the user's."""

import os

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

_STANDARD = os.path.dirname(os.__file__) + os.sep


def is_library(path: str) -> bool:
    """Whether a file is Python's own or installed. An editable copy of hotdesk is neither."""
    return path.startswith(_STANDARD) or "-packages" + os.sep in path


def is_users(path: str) -> bool:
    return not path.startswith((OURS, "<frozen ")) and not is_library(path)
