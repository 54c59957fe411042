"""Maps a model server's error to an exception: retry, wait, or stop and say how to fix it."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from perdure_protocol.errors import PermanentError, RetryAfter
from perdure_protocol.records import Json
from perdure_strategies.agents.models import ContextOverflow, ModelFault, ModelRefused

MIN_WAIT_SECONDS = 0.1
MAX_WAIT_SECONDS = 3600.0
RATE_LIMIT_WAIT_SECONDS = 10.0
"""The wait after a 429 that has no Retry-After header."""

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|prompt is too long"
    r"|exceeds the (context window|maximum number of tokens)",
    re.IGNORECASE,
)


def diagnose(
    who: str, key_env: str | None, status: int, error: Json, headers: Mapping[str, str]
) -> Exception:
    """The exception for an error body. `who` names the model and its server."""
    details = error if isinstance(error, dict) else {"message": error}
    said = " ".join(str(details.get("message") or error or "no reason given").split())
    codes = f"{details.get('code')} {details.get('type')}"
    if status == 200 and isinstance(details.get("code"), int):
        status = details["code"]  # A gateway that has already sent 200 puts the real status here.
    cause = f"HTTP {status}: {said[:400]}"

    if status == 401 or "invalid_api_key" in codes:
        # Leave out the server's message, which often quotes part of the key.
        mend = f"Set {key_env} to a valid key" if key_env else "Give the Model an `api_key_env`"
        return PermanentError(
            f"{who} did not accept the API key (HTTP {status}). {mend}, and restart the worker."
        )
    if status == 402 or "insufficient_quota" in codes:
        return PermanentError(f"{who} has no quota left ({cause}). Add credit to the account.")
    if status == 404 or "model_not_found" in codes:
        return PermanentError(
            f"{who} was not found ({cause}). Check the model's name, and the base URL, which "
            "usually ends in /v1."
        )
    if status == 413 or (status != 429 and _OVERFLOW.search(f"{codes} {said}")):
        return ContextOverflow(
            f"{who} cannot read a prompt this long ({cause}). Give the agent a tighter `history=`, "
            "return less from its tools, or use a model with a larger context."
        )
    if "content_filter" in codes or "content_policy" in codes:
        return ModelRefused(f"{who} refused the prompt ({cause}). Roll back and change the prompt.")
    if 400 <= status < 500 and status not in (408, 409, 429) and "tool_use_failed" not in codes:
        return PermanentError(
            f"{who} refused the request ({cause}). Check the model's settings, and that it "
            "supports what the node uses."
        )
    wait = _seconds_to_wait(headers)
    if wait is None and status == 429:
        wait = RATE_LIMIT_WAIT_SECONDS
    if wait is not None:
        wait = min(max(wait, MIN_WAIT_SECONDS), MAX_WAIT_SECONDS)
        return RetryAfter(wait, f"{who} asked for a wait ({cause}).")
    return ModelFault(f"{who} failed ({cause}).")


def _seconds_to_wait(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(wait := float(headers[name]) / per_second):
                return wait
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
