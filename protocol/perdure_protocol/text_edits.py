"""Finds the few places where two long strings differ, in time linear in their size.

It trims what both begin and end with. Then it looks for a piece that both still hold, splits there,
and does the same on each side. The edits are always exact, but need not be the smallest.
"""

import heapq
from typing import NamedTuple

_MOST_EDITS = 64  # Applying an edit copies the string.
_SPLIT_FROM_CHARS = 128
_PIECE_CHARS = (512, 32)  # The long one first: in repetitive text, a short one is in many places.
_PIECE_AT_EIGHTHS = (4, 2, 6, 1, 3, 5, 7)


class Edit(NamedTuple):
    start: int
    removed: int
    text: str


class _Gap(NamedTuple):
    """A part of the old string, and the part of the new one that replaces it."""

    start: int
    old: str
    new: str


def text_edits(old: str, new: str) -> list[Edit]:
    """The edits that make `new` of `old`. The last comes first, so none moves another's place."""
    settled: list[_Gap] = []
    waiting = [(0, _trimmed(0, old, new))]
    # A split may leave one side with no difference, so count the splits and not the gaps.
    for _ in range(4 * _MOST_EDITS):
        if not waiting or len(settled) + len(waiting) >= _MOST_EDITS:
            break
        _, gap = heapq.heappop(waiting)
        if (shared := _shared_place(gap.old, gap.new)) is None:
            settled.append(gap)
            continue
        in_old, in_new = shared
        before = _trimmed(gap.start, gap.old[:in_old], gap.new[:in_new])
        after = _trimmed(gap.start + in_old, gap.old[in_old:], gap.new[in_new:])
        for side in (before, after):
            if side.old or side.new:
                heapq.heappush(waiting, (-len(side.new), side))
    gaps = sorted([*settled, *(gap for _, gap in waiting)], reverse=True)
    return [Edit(gap.start, len(gap.old), gap.new) for gap in gaps if gap.old or gap.new]


def _trimmed(start: int, old: str, new: str) -> _Gap:
    head = _common(old, new, at_end=False)
    old, new = old[head:], new[head:]
    tail = _common(old, new, at_end=True)
    return _Gap(start + head, old[: len(old) - tail], new[: len(new) - tail])


def _common(a: str, b: str, *, at_end: bool) -> int:
    """How many characters both begin or end with. It bisects, as slices are compared in C."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = min((low + high + 1) // 2, 2 * low + 1)
        if at_end:
            equal = a[len(a) - middle : len(a) - low] == b[len(b) - middle : len(b) - low]
        else:
            equal = a[low:middle] == b[low:middle]
        low, high = (middle, high) if equal else (low, middle - 1)
    return low


def _shared_place(a: str, b: str) -> tuple[int, int] | None:
    """The middle of a piece that both hold, as an offset in each."""
    if len(a) > len(b):  # More of the shorter string is likely to be in the other.
        place = _shared_place(b, a)
        return None if place is None else (place[1], place[0])
    if len(a) < _SPLIT_FROM_CHARS:
        return None
    for size in (size for size in _PIECE_CHARS if size < len(a)):
        for eighths in _PIECE_AT_EIGHTHS:
            at = (len(a) - size) * eighths // 8
            if (found := _find_near(b, a[at : at + size], at)) >= 0:
                return at + size // 2, found + size // 2
    return None


def _find_near(text: str, piece: str, at: int) -> int:
    """Widens the search from `at`. It looks only forwards, since `rfind` is not linear."""
    reach = 0
    while True:
        found = text.find(piece, max(0, at - reach), at + reach + len(piece))
        if found >= 0 or reach >= len(text):
            return found
        reach = 4 * reach + 4
