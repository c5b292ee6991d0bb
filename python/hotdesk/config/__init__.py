"""Reads and checks config files and options. Private to hotdesk."""
