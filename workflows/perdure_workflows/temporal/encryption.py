"""Encrypts all that Temporal stores of a run: payloads, memos and the texts of failures."""

from collections.abc import Sequence

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
    PayloadConverter,
)

from perdure_protocol import stored_names, wire
from perdure_protocol.errors import Unavailable
from perdure_store.keys import Keyring, require_keys


def data_converter(keys: Keyring | None) -> DataConverter:
    """Temporal's default JSON converter, which encrypts if there are keys."""
    if keys is None:
        # The SDK drops a signal that it cannot convert, but retries a task whose codec fails. So
        # even a worker with no keys gets the codec, and an encrypted signal is not lost.
        return DataConverter(payload_codec=EncryptionCodec(None))
    return DataConverter(
        payload_codec=EncryptionCodec(keys), failure_converter_class=EncryptingFailureConverter
    )


class EncryptingFailureConverter(DefaultFailureConverterWithEncodedAttributes):
    """Encrypts every failure except `Unavailable`, by which a worker reports a wrong key.

    Encrypted with that wrong key, the failure would make the history unreadable to other workers.
    """

    def to_failure(
        self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure
    ) -> None:
        if isinstance(exception, Unavailable) or isinstance(exception.__cause__, Unavailable):
            DefaultFailureConverter().to_failure(exception, payload_converter, failure)
        else:
            super().to_failure(exception, payload_converter, failure)


class EncryptionCodec(PayloadCodec):
    """Encrypts each payload whole. It still reads plain ones, such as the `temporal` CLI sends."""

    def __init__(self, keys: Keyring | None) -> None:
        self._keys = keys

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        if self._keys is None:
            return list(payloads)
        return [
            each if wire.PLAIN in each.metadata else _encrypted(each, self._keys)
            for each in payloads
        ]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [self._open(payload) for payload in payloads]

    def _open(self, payload: Payload) -> Payload:
        if payload.metadata.get("encoding") != stored_names.ENCRYPTED_ENCODING:
            return payload
        return Payload.FromString(require_keys(self._keys).decrypt(payload.data))


def _encrypted(payload: Payload, keys: Keyring) -> Payload:
    data = keys.encrypt(payload.SerializeToString())
    return Payload(metadata={"encoding": stored_names.ENCRYPTED_ENCODING}, data=data)
