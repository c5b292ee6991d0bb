"""Serve config files and options. The reader uses these, so they run no user code."""
