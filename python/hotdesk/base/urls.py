"""Removes credentials from URLs, so that they can be logged."""

import re

# Matches a URL's `user:password@`. The second alternative allows an unescaped / in the password.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:\[]*:(?!\d+/)\S*?)@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s`'\")]*")


def without_secrets(text: str) -> str:
    """Returns the text with no user, password or query in any of its URLs."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))
