"""Requests that block, and that are noted in a file as they start."""
