"""Reads how long a server asks a client to wait."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from perdure_protocol.errors import RetryAfter

MIN_SECONDS = 0.1
MAX_SECONDS = 3600.0
DEFAULT_SECONDS = 10.0


def seconds_in(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(wait := float(headers[name]) / per_second):
                return wait
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None


def wait_for(seconds: float | None, reason: str) -> RetryAfter:
    """`seconds` is None if the server did not say."""
    seconds = DEFAULT_SECONDS if seconds is None else seconds
    return RetryAfter(min(max(seconds, MIN_SECONDS), MAX_SECONDS), reason)
