"""Asks pip where it would look for packages, so that uv looks nowhere else.

pip knows which of its files and variables count, and in what order. `pip config list` sorts the
files by name, and so does not show which wins. pip's own option parser is asked instead.
"""

import json
import subprocess
import sys
from dataclasses import dataclass

from hotdesk.base.errors import UserError

_SCRIPT = """\
import sys
sys.path[:] = filter(None, sys.path)  # The current folder may have a json.py.
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI

options = vars(create_command("install").parse_args([])[0])
if options["index_url"] == PyPI.simple_url:
    options["index_url"] = None
print(json.dumps({name: options[name] for name in sys.argv[1:]}))
"""


@dataclass(frozen=True)
class Settings:
    """pip's index settings. The fields have the names that its parser uses."""

    index_url: str | None  # None for the public index, in whose place uv may have its own setting.
    extra_index_urls: list[str]
    no_index: bool
    find_links: list[str]
    constraints: list[str]
    trusted_hosts: list[str]
    cert: str | None
    client_cert: str | None
    proxy: str | None


def settings(env: dict[str, str]) -> Settings:
    """Returns the settings of `pip install`, run by this interpreter with these variables."""
    command = [sys.executable, "-c", _SCRIPT, *Settings.__annotations__]
    asked = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if asked.returncode:  # What pip said is left out, since it may quote a line with a password.
        raise UserError(
            "pip cannot tell its settings, so hotdesk does not know which index to use. To see "
            f"why, run `{sys.executable} -m pip install --help`. If pip is missing, install it"
        )
    return Settings(**json.loads(asked.stdout.splitlines()[-1]))
