"""Keeps in the store any payload that is too large for Temporal.

States never get that large, since they travel by reference. But a run's position can: a hundred
open requests with their shown values, or a rollback's two thousand undos.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

from pydantic_core import from_json, to_json
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import PayloadCodec, SerializationContext, WithSerializationContext

from perdure_protocol import stored_names, wire
from perdure_protocol.values import StoredValue
from perdure_store.blob_store import BlobStore
from perdure_store.stored_values import pack, unpack
from perdure_workflows.temporal.connection import with_converter


class LargePayloadCodec(PayloadCodec, WithSerializationContext):
    """Wraps the encrypting codec, and stores only the payloads that `wire` has marked as large."""

    def __init__(self, inner: PayloadCodec, blobs: BlobStore | None) -> None:
        self.inner, self._blobs = inner, blobs

    def with_context(self, context: SerializationContext) -> Self:
        """Copies only for a codec that needs it: a copy makes the SDK rebuild its converters."""
        if isinstance(self.inner, WithSerializationContext):
            return type(self)(self.inner.with_context(context), self._blobs)
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self.inner.encode([await self._stored(each) for each in payloads])

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [await self._fetched(each) for each in await self.inner.decode(payloads)]

    async def _stored(self, payload: Payload) -> Payload:
        if wire.LARGE not in payload.metadata:
            return payload
        run_id = payload.metadata[wire.LARGE].decode()
        stored = await pack(wire.decode(payload), run_id, self._blobs)
        assert stored.address is not None
        return Payload(
            metadata={"encoding": stored_names.STORED_ENCODING},
            data=to_json([run_id, stored.address]),
        )

    async def _fetched(self, payload: Payload) -> Payload:
        if payload.metadata.get("encoding") != stored_names.STORED_ENCODING:
            return payload
        run_id, address = from_json(payload.data)
        value = await unpack(StoredValue(address=address), run_id, self._blobs)
        return wire.encode(value, owner=run_id).payload


def with_overflow(client: Client, blobs: BlobStore | None) -> Client:
    """A copy of the client that puts large payloads in `blobs`. Apply `with_keys` first."""
    codec = client.data_converter.payload_codec
    assert codec is not None
    inner = codec.inner if isinstance(codec, LargePayloadCodec) else codec
    outer = LargePayloadCodec(inner, blobs)
    return with_converter(client, dataclasses.replace(client.data_converter, payload_codec=outer))
