"""Packs JSON as a stored value: inline in history if it is small, and in the store if large."""

from pydantic_core import to_json

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_protocol.records import Json, deeper_than
from perdure_protocol.values import StoredValue
from perdure_store.blob_store import BlobStore


class StoreTrouble(Unavailable):
    """A run's values cannot be saved or read. The run waits, and goes on once the store is back."""


class NeedsStore(StoreTrouble):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}, which needs a store. Set PERDURE_STORE for every worker and client"
        )


def check_size(value: Json, what: str) -> None:
    """Refuses an oversized value from a client, before any of it is written."""
    if (size := len(to_json(value))) > limits.STATE_BYTES:
        raise InvalidValue(
            f"{what} holds at most {limits.STATE_BYTES // limits.MB} MB. Keep bulk data "
            "elsewhere, and send its address."
        )
    # The machine refuses a deep value that it sees, but it never sees one that is in the store.
    if size >= limits.STORE_FROM_BYTES and deeper_than(value, limits.JSON_DEPTH):
        raise InvalidValue(f"{what} may be nested at most {limits.JSON_DEPTH} deep.")


async def pack(
    value: Json, run_id: str, blobs: BlobStore | None, *, most: int = limits.PAYLOAD_BYTES
) -> StoredValue:
    """Puts a large value in the store. With no working store, up to `most` bytes stay inline."""
    size = len(to_json(value))
    if blobs is not None and size >= limits.STORE_FROM_BYTES:
        try:
            return StoredValue(address=await blobs.pack(run_id, value))
        except Unavailable as error:
            if size > most:
                raise StoreTrouble(str(error)) from error
    if size > most:
        raise NeedsStore(f"Run {run_id} must save {size // limits.KB} KB at once")
    return StoredValue(value=value)


async def unpack(stored: StoredValue, run_id: str, blobs: BlobStore | None) -> Json:
    if stored.address is None:
        return stored.value
    if blobs is None:
        raise NeedsStore(f"Run {run_id} has large values")
    try:
        return await blobs.unpack(stored.address)
    except Unavailable as error:
        raise StoreTrouble(str(error)) from error
