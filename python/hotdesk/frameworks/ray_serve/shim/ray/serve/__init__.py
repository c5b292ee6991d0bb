"""hotdesk's own `ray.serve`."""

from . import config, context, exceptions, handle, metrics, schema
from .api import *  # noqa: F403
from .batching import batch
from .config import HTTPOptions
