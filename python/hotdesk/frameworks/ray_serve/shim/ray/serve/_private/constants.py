"""Private in Ray, but apps import these all the same."""

SERVE_LOGGER_NAME = "ray.serve"
SERVE_DEFAULT_APP_NAME = "default"
