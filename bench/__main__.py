"""Measures hotdesk beside its peers, and says which targets it reaches."""

import argparse
import os
import platform
import signal
import sys
from pathlib import Path

from bench import _chart, _network, _peers
from bench._errors import BenchError
from bench._run import Run
from bench._servers import CONTENDERS
from bench.figures import FIGURES


def main() -> None:
    options = _parse_arguments()
    figures = [FIGURES[name] for name in options.figures or FIGURES]
    wanted = {name for figure in figures for name in figure.contenders if name in options.servers}

    isolated = _network.is_isolated()
    can_isolate = not isolated and _network.can_isolate()
    rays = {name for name in wanted if _peers.package_of(name) == "ray"}
    if rays and not (isolated or can_isolate):
        wanted -= rays
        print(
            "Skipping Ray Serve. It listens on every interface and may call cloud metadata "
            "addresses, so it runs only in a network namespace, and `unshare -rn` fails here."
        )
    _peers.install(wanted)
    runs = [(each, [name for name in each.contenders if name in wanted]) for each in figures]
    runs = [(figure, contenders) for figure, contenders in runs if contenders]
    for figure, contenders in runs:
        figure.prepare(contenders)
    if can_isolate:
        _network.execute_isolated([sys.executable, "-m", "bench", *sys.argv[1:]])
    _network.raise_loopback()

    # Unwinding stops the server that is running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cores = len(os.sched_getaffinity(0))
    packages = set(map(_peers.package_of, wanted))
    pins = [pinned[0] for name, pinned in _peers.PEERS.items() if name in packages]
    print(f"{cores} cores ({platform.machine()}), Python {platform.python_version()}")
    if pins:
        print(", ".join(pins))
    for figure, contenders in runs:
        figure.measure(Run(contenders=contenders, quick=options.quick))
        if options.chart:  # Each time, so that a figure that fails loses no earlier one.
            options.chart.write_text(_chart.draw())


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "figures", nargs="*", metavar="FIGURE", help=f"any of {', '.join(FIGURES)} (default: all)"
    )
    parser.add_argument(
        "--servers",
        type=lambda names: names.split(","),
        default=list(CONTENDERS),
        metavar="A,B",
        help=f"only these, of {','.join(CONTENDERS)}",
    )
    parser.add_argument(
        "--quick", action="store_true", help="one short round: shows that it works, and no more"
    )
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="also draw the comparisons, as an SVG file"
    )
    options = parser.parse_args()
    if options.chart and not options.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {options.chart.parent}")
    for given, known in (options.figures, list(FIGURES)), (options.servers, list(CONTENDERS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return options


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"bench: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
