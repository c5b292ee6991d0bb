"""The replica: constructs the service, serves requests, drains and parks."""
