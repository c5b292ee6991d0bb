"""Errors, logging and import helpers, which every other package uses. Private to hotdesk."""
