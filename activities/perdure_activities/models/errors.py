"""Maps any API's failure to an exception: retry, wait, or stop and say how to fix it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from perdure_activities import retry_after
from perdure_activities.models.adapter import Malformed, NoAnswer, ServerError, Unfinished
from perdure_activities.models.endpoints import Endpoint
from perdure_protocol.errors import PermanentError
from perdure_protocol.records import Json
from perdure_strategies.agents.models import ContextOverflow, Model, ModelFault, ModelRefused

# The fields in which an error speaks for itself. Others may echo the prompt or the model's reply.
_OWN_WORDS = {"error", "errors", "message", "Message", "code", "type", "param"}
_OWN_WORDS |= {"status", "details", "reason", "violations", "quotaId", "retryDelay"}  # Google's
_OWN_WORDS |= {"detail", "msg", "loc"}  # FastAPI's
_OWN_WORDS |= {"metadata", "raw"}  # Where OpenRouter puts the provider's error

_BAD_KEY = re.compile(r"\binvalid_api_key\b|API_KEY_INVALID|API key (not valid|expired)")
_NO_QUOTA = re.compile(
    r"\binsufficient_quota\b|credit balance|used all available credits|enable billing"
    r"|specified (workspace )?API usage limits|quotaId\W+[\w-]*PerDay"
    # A message may quote the name of a tool, so these count only as a code.
    r'|"(code|type)": "\w*(billing_(hard_limit|error)|credit_balance|(spend|usage)_limit'
    r"|budget_exceeded)"
)
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum (context|prompt) length"
    r"|(prompt|input) is too long|exceeds the (context window|maximum number of tokens)"
    r"|exceeded model token limit|reduce the length of the messages",
    re.IGNORECASE,
)
# OpenAI's 429 for one request that is larger than a whole minute's allowance. No wait helps it.
_OVER_ALLOWANCE = "tokens must be reduced"
_FILTERED = re.compile(r"content_filter|content_policy|policy_violation|bio_policy|invalid_prompt")
# An error within a stream has no status of its own, so its code stands in for one.
_STATUSES = {
    429: re.compile(r"rate_limit|too_many_requests"),
    400: re.compile(r"invalid_(request|image|base64|encrypted)|image_|unsupported_"),
}


def who(model: Model, endpoint: Endpoint) -> str:
    return f"Model '{model.name}' at {endpoint.host}"


def diagnose(model: Model, endpoint: Endpoint, failure: Exception, mend: str = "") -> Exception:
    """The exception for one of an adapter's `FAILURES`. `mend` is for a request that is refused."""
    name = who(model, endpoint)
    mend = mend or "Check the model's settings, and that it supports what the node uses."
    match failure:
        case ServerError():
            return _from_server(name, endpoint, failure, mend)
        case NoAnswer(args=("Redirected",)):
            return PermanentError(
                f"{name} redirected the request to another server, which is not given the key. "
                "If you trust that server, make it the base URL."
            )
        case NoAnswer():
            return ModelFault(
                f"{name} did not answer ({failure}). Check that the server is up and in reach.",
                down=True,
            )
        case Unfinished():
            return ModelFault(f"{name} ended its stream before the answer was finished.")
        case Malformed():
            return ModelFault(
                f"{name} answered 200, but not with a completion: "
                f"{endpoint.redact(str(failure))[:200]!r}. If it goes on, check the base URL."
            )
    reason = endpoint.redact(" ".join(str(failure).split()))[:400].rstrip(".")
    return PermanentError(f"{name} cannot be sent this request: {reason}. {mend}")


def is_bad_key(error: ServerError) -> bool:
    status, _, _, whole = _read(error)
    return status == 401 or bool(_BAD_KEY.search(whole))


def refusal_of_form(failure: Exception) -> str:
    """What was said, if the request was refused as invalid. Otherwise nothing."""
    if not isinstance(failure, ServerError):
        return "" if isinstance(failure, NoAnswer | Malformed | Unfinished) else str(failure)
    status, said, codes, whole = _read(failure)
    causes = (_BAD_KEY, _NO_QUOTA, _OVERFLOW)
    other_cause = (
        _is_a_bad_draw(codes)
        or _FILTERED.search(codes)
        or any(cause.search(whole) for cause in causes)
    )
    # llama.cpp reports a chat template's objection, or a schema's, as its own failure.
    invalid = status in (400, 422) or (status == 500 and re.search("alternate|schema", said))
    # A stand-in's traceback may hold any word, and a second request would hide a failed test.
    return "" if other_cause or not invalid or "script_raised" in codes else f"{said} {whole}"


def _read(error: ServerError) -> tuple[int, str, str, str]:
    """An error's status, its message, its codes, and all its own words as text."""
    body: Json = error.body[0] if isinstance(error.body, list) and error.body else error.body
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    details = _own_words(body if isinstance(body, dict) else {"message": body})
    said = str(details.get("message") or details.get("detail") or body or "no reason given")
    codes, status = f"{details.get('code')} {details.get('type')}", error.status
    if status == 200 and isinstance(details.get("code"), int):
        status = details["code"]  # A gateway that has already sent 200 puts the real status here.
    elif status == 200:
        status = next((each for each, code in _STATUSES.items() if code.search(codes)), status)
    return status, said, codes, json.dumps(details, default=str)


def _own_words(value: Json) -> Json:
    if isinstance(value, str) and value.startswith("{"):  # A gateway quotes the provider's error.
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        return {key: _own_words(inner) for key, inner in value.items() if key in _OWN_WORDS}
    return list(map(_own_words, value)) if isinstance(value, list) else value


def _from_server(name: str, endpoint: Endpoint, error: ServerError, mend: str) -> Exception:
    status, said, codes, whole = _read(error)
    cause = f"HTTP {status}: {' '.join(endpoint.redact(said).split())[:400]}"

    if _is_a_bad_draw(codes):
        return ModelFault(f"{name} failed ({cause}).")
    if is_bad_key(error):
        # Leave out the server's message, which often quotes part of the key.
        key_env = endpoint.key_env
        mend = f"Set {key_env} to a valid key" if key_env else "Give the Model an `api_key_env`"
        return PermanentError(
            f"{name} did not accept the API key (HTTP {status}). {mend}, and restart the worker."
        )
    if status == 402 or (status < 500 and _NO_QUOTA.search(whole)):
        return PermanentError(f"{name} has no quota left ({cause}). Add credit to the account.")
    if status == 404 or "model_not_found" in codes:
        ends = "usually ends" if endpoint.api in ("chat", "responses") else "does not end"
        return PermanentError(
            f"{name} was not found ({cause}). Check the model's name, and the base URL, which "
            f"{ends} in /v1."
        )
    if status == 413 or (_OVER_ALLOWANCE in whole if status == 429 else _OVERFLOW.search(whole)):
        return ContextOverflow(
            f"{name} cannot read a prompt this long ({cause}). Give the agent a tighter "
            "`history=`, return less from its tools, or use a model with a larger context."
        )
    if _FILTERED.search(codes):
        return ModelRefused(
            f"{name} refused the prompt ({cause}). Roll back and change the prompt."
        )
    if 400 <= status < 500 and status not in (408, 409, 429):
        return PermanentError(f"{name} refused the request ({cause}). {mend}")
    wait = _seconds_to_wait(error.headers, whole)
    if wait is not None or status == 429:
        return retry_after.wait_for(wait, f"{name} asked for a wait ({cause}).")
    return ModelFault(f"{name} failed ({cause}).", down=True)


def _is_a_bad_draw(codes: str) -> bool:
    """Whether the server refused what its own model wrote, which another attempt may get right."""
    return "tool_use_failed" in codes or "json_validate_failed" in codes


def _seconds_to_wait(headers: Mapping[str, str], body: str) -> float | None:
    if (seconds := retry_after.seconds_in(headers)) is not None:
        return seconds
    delay = re.search(r'"retryDelay": "(\d+(?:\.\d+)?)s"', body)  # Google says it in the body.
    return float(delay[1]) if delay else None
