"""hotdesk has no public Python API: use the `hotdesk` command."""
