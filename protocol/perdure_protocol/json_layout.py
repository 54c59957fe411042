"""Records what another JSON writer may change in a document, and puts it back.

`jq` and JavaScript write 9.0 as 9, and may reorder keys. A run can tell: digests tell 9.0 from 9,
and a dict's order is part of the state. A layout is a line of words, one for each object, number
and null of the document, taken in the order of sorted keys:

    2,0,1   an object: the rank of each of its keys, in the order that they were written
    -       an object whose keys are sorted, an integer, a fraction or a null
    f  z    a float that is a whole number, and -0.0
    nan  inf  -inf
"""

import math
import sys
from collections.abc import Iterator
from decimal import Decimal

from perdure_protocol.records import Json

_PLAIN = "-"
_NOT_FINITE = {"nan": None, "inf": sys.float_info.max, "-inf": -sys.float_info.max}
"""What `jq` writes for each. JavaScript writes null for all."""
_EXPONENT_FROM = 1e15  # From here on, a writer may give an integer as 1e+15.


def layout_of(value: Json) -> str:
    return " ".join(_words(value))


def _words(value: Json) -> Iterator[str]:
    if isinstance(value, dict):
        ranks = {key: str(rank) for rank, key in enumerate(sorted(value))}
        yield _PLAIN if list(value) == list(ranks) else ",".join(ranks[key] for key in value)
        for key in ranks:
            yield from _words(value[key])
    elif isinstance(value, list):
        for item in value:
            yield from _words(item)
    elif isinstance(value, float) and not math.isfinite(value):
        yield repr(value)
    elif isinstance(value, float) and value.is_integer():
        yield "z" if repr(value) == "-0.0" else "f"
    elif not isinstance(value, str | bool):
        yield _PLAIN


def restored(value: Json, layout: str) -> Json:
    """The value as it was written, or None if the layout does not fit it.

    A layout may fit a value that was changed, so compare the result with a checksum.
    """
    try:
        return _restored(value, iter(layout.split()))
    except (StopIteration, ValueError, TypeError, LookupError, OverflowError):
        return None


def _restored(value: Json, words: Iterator[str]) -> Json:
    if isinstance(value, str | bool):
        return value
    if isinstance(value, list):
        return [_restored(item, words) for item in value]
    word = next(words)
    if not isinstance(value, dict):
        return _number(value, word)
    keys = sorted(value)
    items = {key: _restored(value[key], words) for key in keys}
    if word == _PLAIN:
        return items
    # Joined with `items`, so that a key that was added is kept for the checksum to notice.
    return dict.fromkeys(keys[int(rank)] for rank in word.split(",")) | items


def _number(value: float | None, word: str) -> float | None:
    if word in _NOT_FINITE:
        return float(word) if value in (None, _NOT_FINITE[word]) else value
    if value is None:
        return None
    if word != _PLAIN:
        return -0.0 if word == "z" and value == 0 else float(value)
    if isinstance(value, float) and value.is_integer() and abs(value) >= _EXPONENT_FROM:
        return int(Decimal(repr(value)))
    return value
