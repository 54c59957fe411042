"""Derives trace and span ids that all workers agree on, so history need not store them."""

import hashlib


def trace_id(run_id: str, uid: str) -> int:
    """Includes the run's id, because an imported run shares its source's uid."""
    return _number(16, "trace", run_id, uid)


def span_id(trace: int, *name: object) -> int:
    """With no name, returns the id of the root span."""
    return _number(8, "span", trace, *name)


def _number(size: int, *parts: object) -> int:
    hashed = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(hashed[:size]) or 1  # Zero is not a valid id.
