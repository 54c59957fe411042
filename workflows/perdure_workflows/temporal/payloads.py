"""Reads and writes a run's payloads as the SDK does, for code that calls Temporal's API itself.

A user's codec may depend on the serialization context, and their payloads may be in external
storage. So each payload takes the converter's whole path, in the context that the SDK gives it.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadConverter, WorkflowSerializationContext

from perdure_protocol import wire
from perdure_protocol.errors import PerdureError, Unavailable
from perdure_protocol.records import Json


def converter_for(temporal: Client, run_id: str) -> DataConverter:
    """The converter of a workflow's input, signals, memo and result."""
    context = WorkflowSerializationContext(namespace=temporal.namespace, workflow_id=run_id)
    return temporal.data_converter.with_context(context)


async def decoded(temporal: Client, run_id: str, payloads: Sequence[Payload]) -> list[Json]:
    with decoding(run_id):
        return await converter_for(temporal, run_id).decode(payloads)


async def encoded(temporal: Client, run_id: str, *values: Json, large: bool = False) -> Payloads:
    """With `large`, a value that is too large for Temporal goes to the store."""
    raw = [wire.encode(value, owner=run_id if large else None) for value in values]
    return await converter_for(temporal, run_id).encode_wrapper(raw)


def unconverted(converter: DataConverter) -> DataConverter:
    """A copy whose `decode` fetches and decodes payloads, and returns them as payloads."""
    return dataclasses.replace(converter, payload_converter_class=_AsTheyAre)


@contextmanager
def decoding(run_id: str) -> Iterator[None]:
    """Raises Unavailable for whatever a user's codec or storage driver raises."""
    try:
        yield
    except PerdureError:
        raise
    except Exception as error:
        raise Unavailable(
            f"Run {run_id} cannot be decoded: {type(error).__name__}: {str(error).rstrip('.')}. "
            "Give this client the data converter that its workers have."
        ) from error


class _AsTheyAre(PayloadConverter):
    def to_payloads(self, values: Sequence[Any]) -> list[Payload]:
        return list(values)

    def from_payloads(
        self, payloads: Sequence[Payload], type_hints: list[type] | None = None
    ) -> list[Any]:
        return list(payloads)
