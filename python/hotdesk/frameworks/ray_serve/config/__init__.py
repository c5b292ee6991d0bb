"""Serve config files and options. Nothing here runs user code."""
