"""Runs the fuzzers under ASan and UBSan, one on each core at a time."""

import argparse
import sys

from tools import fuzz
from tools.fuzz._seeds import TARGETS


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=60, help="for each (default: 60)")
    parser.add_argument("--brief", action="store_true", help="as `./dev test` runs them")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in TARGETS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(TARGETS)}")
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    names = options.names or list(TARGETS)
    passed = fuzz.briefly(names) if options.brief else fuzz.at_length(names, options.seconds)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
