"""The one way that a run fails."""


class BenchError(Exception):
    """A figure cannot be trusted, or cannot be taken. Shown with no traceback."""
