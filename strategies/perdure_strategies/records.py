"""What all stored data has in common: its format version, its base class and its hashes."""

import hashlib
import json
from datetime import timedelta
from typing import Any, TypeAlias

from pydantic import BaseModel, ConfigDict

FORMAT = 1
"""The version of the machine's rules, and of all that it writes to a history."""

Json: TypeAlias = Any
"""None, bool, int, float, str, or a list or string-keyed dict of those."""

Duration: TypeAlias = float | timedelta
"""Seconds, or a timedelta."""


class Record(BaseModel):
    """Plain data that is written to a history, the store or a file.

    Defaults are left out when it is written, so a default is part of the format.
    """

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")

    def to_json(self) -> Json:
        return self.model_dump(exclude_defaults=True)


def digest(*parts: Json) -> str:
    """A 96-bit name for some JSON, the same in every process."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else float(duration)
