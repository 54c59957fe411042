"""Trace and span ids that every worker can work out alike, so that history need not carry them."""

import hashlib


def trace_id(run_id: str, uid: str) -> int:
    """An import shares its source's uid, and its id gives it a trace of its own."""
    return _number(16, "trace", run_id, uid)


def span_id(trace: int, *name: object) -> int:
    """With no name, the root's."""
    return _number(8, "span", trace, *name)


def _number(size: int, *parts: object) -> int:
    hashed = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(hashed[:size]) or 1  # Zero is not a valid id.
