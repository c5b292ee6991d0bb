"""URLs as they may be shown in a log."""

import re

# The second form is a password with a slash that should have been escaped.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:\[]*:(?!\d+/)\S*?)@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s`'\")]*")


def without_secrets(text: str) -> str:
    """The text, with no user, password or query in any of its URLs."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))
