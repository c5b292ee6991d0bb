"""One picture of a run: for each comparison, hotdesk beside the best of the others."""

import math
from collections.abc import Collection
from html import escape
from statistics import median
from typing import NamedTuple

from bench._run import Samples

_WIDTH, _ROW, _TOP = 800, 24, 30
_LABELS_END, _LEVEL_X = 330, 450  # Where the labels end, and where a ratio of 1 lies.
_DOUBLING, _DOUBLINGS_BEHIND, _DOUBLINGS_AHEAD = 45, 2, 5
_AHEAD, _BEHIND, _GRID, _TEXT = "#2a7ab9", "#d9822b", "#d8dee4", "#1f2328"


class _Row(NamedTuple):
    label: str
    peer: str
    advantage: float  # Above 1 where hotdesk is better.


_rows: list[_Row] = []


def add(label: str, samples: Samples, *, is_rate: bool, among: Collection[str] = ()) -> None:
    """More of a rate is better, and less of anything else. `among` narrows the peers."""
    medians = {name: median(values) for name, values in samples.items()}
    ours = medians.pop("hotdesk", 0)
    peers = {name: value for name, value in medians.items() if name in (among or medians)}
    if ours and peers and all(peers.values()):
        ratios = {name: ours / value if is_rate else value / ours for name, value in peers.items()}
        best = min(ratios, key=ratios.__getitem__)
        _rows.append(_Row(label, best, ratios[best]))


def draw() -> str:
    bottom = _TOP + _ROW * len(_rows)
    height = bottom + 44
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'font-family="sans-serif" font-size="13" fill="{_TEXT}">',
        "<title>hotdesk beside the best peer</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        _text(_LEVEL_X - 8, 18, "behind", "end"),
        _text(_LEVEL_X + 8, 18, "hotdesk is ahead", "start"),
    ]
    for power in range(-_DOUBLINGS_BEHIND, _DOUBLINGS_AHEAD + 1):
        x, colour = _LEVEL_X + power * _DOUBLING, _GRID if power else _TEXT
        parts.append(f'<path d="M{x} {_TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(_text(x, bottom + 15, f"{2**power:g}", "middle"))
    for index, row in enumerate(_rows):
        parts += _bar(row, _TOP + _ROW * index)
    caption = "Times as good as the best peer, which is named"
    return "\n".join([*parts, _text(_LEVEL_X + 60, bottom + 35, caption, "middle"), "</svg>\n"])


def _bar(row: _Row, top: int) -> list[str]:
    doublings = min(max(math.log2(row.advantage), -_DOUBLINGS_BEHIND), _DOUBLINGS_AHEAD)
    left, right = sorted((_LEVEL_X, _LEVEL_X + round(doublings * _DOUBLING)))
    colour = _AHEAD if row.advantage >= 1 else _BEHIND
    return [
        _text(_LABELS_END, top + 14, row.label, "end"),
        f'<rect x="{left}" y="{top + 2}" width="{right - left}" height="16" fill="{colour}"/>',
        _text(right + 6, top + 14, f"{row.advantage:.3g}, {row.peer}", "start"),
    ]


def _text(x: int, y: int, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
