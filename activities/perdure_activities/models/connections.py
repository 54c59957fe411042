"""Opens one adapter for each endpoint. An API's packages are imported when it is first used."""

import asyncio
from contextlib import suppress
from importlib import import_module

from perdure_activities.models.adapter import Adapter
from perdure_activities.models.endpoints import Endpoint
from perdure_protocol.errors import PermanentError
from perdure_strategies.agents.models import Api, Model

# For each API: its adapter's class, in the module of the API's name, and the extra that it needs.
_ADAPTERS: dict[Api, tuple[str, str | None]] = {
    "chat": ("ChatAdapter", None),
    "responses": ("ResponsesAdapter", None),
    "anthropic": ("AnthropicAdapter", "anthropic"),
    "google": ("GoogleAdapter", "google"),
}


class Connections:
    def __init__(self) -> None:
        self._adapters: dict[Endpoint, Adapter] = {}
        self._opening = asyncio.Lock()

    async def to(self, endpoint: Endpoint, model: Model) -> Adapter:
        if endpoint not in self._adapters:
            # A thread cannot be cancelled, so if this attempt times out, the next gets its work.
            await asyncio.shield(self._add(endpoint, model))
        endpoint.check(model)
        return self._adapters[endpoint]

    async def _add(self, endpoint: Endpoint, model: Model) -> None:
        async with self._opening:
            if endpoint not in self._adapters:
                # Importing an SDK takes seconds, and must not block the event loop.
                self._adapters[endpoint] = await asyncio.to_thread(_open, endpoint, model)

    async def aclose(self) -> None:
        async with self._opening:
            while self._adapters:
                await self._adapters.popitem()[1].aclose()


def _open(endpoint: Endpoint, model: Model) -> Adapter:
    name, extra = _ADAPTERS[endpoint.api]
    # The openai client looks into httpx, if that is loaded, and fails a reply that it has already
    # received if another thread is half way through importing it. So it comes before any request.
    with suppress(ImportError):
        import_module("httpx")
    try:
        adapter: type[Adapter] = getattr(import_module(f"{__package__}.{endpoint.api}"), name)
    except ImportError:
        if extra is None:
            raise
        raise PermanentError(
            f"Model '{model.name}' needs the `{extra}` extra. Run `pip install "
            f"'perdure[{extra}]'`, and restart the worker."
        ) from None
    endpoint.check(model)
    return adapter(endpoint)
