"""The core's table of settings, which a reader of hotdesk.yaml is given."""

import functools
import json
import subprocess

from harness import HOTDESK


@functools.cache
def settings_table():
    return json.loads(subprocess.check_output([HOTDESK, "--settings"]))
