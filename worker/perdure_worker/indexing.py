"""Registers the search attributes where it may, and tells the workflows which they can write."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

from temporalio.client import Client

from perdure_protocol.errors import Unavailable
from perdure_store.keys import Keyring
from perdure_workflows.temporal.search_attributes import (
    OF_LABELS,
    OF_STATUS,
    UNKEYED,
    Attributes,
    ensure_search_attributes,
    label_term,
    until_searchable,
)


class Index:
    def __init__(self, on_searchable: Callable[[], None]) -> None:
        self._keys, self._on_searchable = Keyring.from_env(), on_searchable
        self._has_labels = False

    def label_terms(self, labels: Mapping[str, str]) -> list[str] | None:
        if not self._has_labels:
            return None
        terms = [label_term(name, value, self._keys) for name, value in labels.items()]
        return [*terms, UNKEYED] if terms and self._keys is None else terms

    @asynccontextmanager
    async def watched(self, temporal: Client) -> AsyncIterator[None]:
        """Goes on looking for the attributes that are missing, which an operator may register."""

        async def look_out_for(attributes: Attributes) -> None:
            await until_searchable(temporal, attributes)
            self._found(attributes)

        missing = [each for each in (OF_STATUS, OF_LABELS) if not await self._has(temporal, each)]
        tasks = [asyncio.create_task(look_out_for(each)) for each in missing]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def _has(self, temporal: Client, attributes: Attributes) -> bool:
        with suppress(Unavailable):
            if await ensure_search_attributes(temporal, attributes):
                self._found(attributes)
                return True
        return False

    def _found(self, attributes: Attributes) -> None:
        if attributes is OF_LABELS:
            self._has_labels = True
        else:
            self._on_searchable()
