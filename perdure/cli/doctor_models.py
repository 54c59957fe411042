"""Checks models for `perdure doctor`, by each server's list of its models."""

import asyncio
import os
from collections.abc import Sequence
from datetime import UTC, datetime

from perdure.cli.doctor_finding import Finding, Result
from perdure_activities.models.adapter import FAILURES, Listing, ServerError
from perdure_activities.models.connections import Connections
from perdure_activities.models.endpoints import DEFAULTS, Endpoint
from perdure_activities.models.errors import diagnose, is_bad_key
from perdure_protocol.errors import PermanentError
from perdure_strategies.agents.models import Model, with_fallbacks

_TIMEOUT_S = 15


async def examine(models: Sequence[Model]) -> list[Finding]:
    """A finding on the environment, and one for each model and fallback."""
    every = [each for model in models for each in with_fallbacks(model)]
    distinct = {(model.name, Endpoint.of(model)): model for model in every}
    connections = Connections()
    try:
        found = await asyncio.gather(*(_look_up(each, connections) for each in distinct.values()))
    finally:
        await connections.aclose()
    named = zip(distinct.values(), found, strict=True)
    return [_environment(bool(models)), *(Finding(f"model {m.name}", *said) for m, said in named)]


def _environment(models_are_named: bool) -> Finding:
    said = []
    for api in ("chat", "anthropic", "google"):
        endpoint, variable = Endpoint.of(Model("", api=api)), DEFAULTS[api].url_env
        if not endpoint.names_a_server:
            detail = f"{variable} must begin with http:// or https://, and name a server."
            return Finding("model", "failed", detail)
        if endpoint.key or os.environ.get(variable):
            said.append(f"{endpoint.host}, with {'a' if endpoint.key else 'no'} key")
    if models_are_named:
        detail = "; ".join(said) or "The environment has no default key or server"
        return Finding("model", "ok" if said else "skipped", f"{detail}.")
    if not said:
        detail = "Agents need OPENAI_API_KEY, or OPENAI_BASE_URL for another server."
        return Finding("model", "warning", detail)
    mend = "To check a model, give a TARGET or --model."
    return Finding("model", "ok", f"{'; '.join(said)} (not contacted). {mend}")


async def _look_up(model: Model, connections: Connections) -> tuple[Result, str]:
    endpoint = Endpoint.of(model)
    try:
        adapter = await connections.to(endpoint, model)
        async with asyncio.timeout(_TIMEOUT_S):
            listing = await adapter.look_up(model.name)
    except PermanentError as error:
        return "failed", str(error)
    except TimeoutError:
        return "failed", f"{endpoint.host} did not answer in {_TIMEOUT_S} s."
    except FAILURES as failure:
        # A server may well serve a model without listing any, or without letting this key see them.
        if isinstance(failure, ServerError) and not is_bad_key(failure):
            return "warning", f"{endpoint.host} does not say if it has it (HTTP {failure.status})."
        return "failed", str(diagnose(model, endpoint, failure))
    if listing is not None:
        return _standing(listing, endpoint.host)
    unknown = f"Unknown at {endpoint.host}. Check its name, or choose a current model."
    if endpoint.is_providers_own:
        return "failed", unknown
    return "warning", f"{unknown} Some servers, though, answer to names that they do not list."


def _standing(listing: Listing, host: str) -> tuple[Result, str]:
    day = listing.shutdown
    # A model that is only deprecated is still served, even when its date has passed.
    if listing.retired or (day and day <= datetime.now(UTC).date() and not listing.deprecated):
        return "failed", f"It was shut down{f' on {day}' if day else ''}. Choose a current model."
    if day or listing.deprecated:
        news = f"Its shutdown date is {day}" if day else "It is deprecated"
        return "warning", f"{news}. Move to a current model."
    return "ok", f"Known at {host}, with no shutdown date."
