"""The packages and source files that an app runs with. Private to hotdesk."""
