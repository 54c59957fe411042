"""Splits JSON into chunks that similar values share, and joins the chunks again.

A chunk is a piece of the value's JSON text, in which other chunks appear as holes: a NUL, then an
address. JSON text never holds a raw NUL, so no user data can be mistaken for a hole.

A long string is always its own chunk. A long list or dict is cut after items chosen by their own
hash, so the cuts stay in place when other items are added or removed. The resulting list of holes
is cut in the same way, until it fits in its parent.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json

ADDRESS_BYTES = 20

# Changing a size leaves old data readable, but new data then shares less with it.
_SMALLEST_BYTES = 1000
_USUAL_BYTES = 4096
_LARGEST_BYTES = 16_384
_STRING_PIECE_CHARS = 262_144

_HOLE = re.compile(rb"\x00([0-9a-f]{%d})" % (2 * ADDRESS_BYTES))
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def split(value: Json, digest: Callable[[bytes], bytes]) -> tuple[str, dict[str, bytes]]:
    """Returns the value's address, and all its chunks by address."""
    splitter = _Splitter(digest)
    try:
        root = splitter.keep(splitter.text_of(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValue(f"Only JSON can be stored: {error}.") from error
    return root, splitter.chunks


def join(root: str, chunks: Mapping[str, bytes]) -> Json:
    def filled(address: str) -> bytes:
        return _HOLE.sub(lambda hole: filled(hole[1].decode()), chunks[address])

    return json.loads(filled(root).decode(errors="surrogatepass"))


def holes_in(chunk: bytes) -> set[str]:
    return {address.decode() for address in _HOLE.findall(chunk)}


def address_of(digest: bytes) -> str:
    return digest[:ADDRESS_BYTES].hex()


class _Splitter:
    def __init__(self, digest: Callable[[bytes], bytes]) -> None:
        self._digest = digest
        self.chunks: dict[str, bytes] = {}

    def keep(self, chunk: bytes) -> str:
        address = address_of(self._digest(chunk))
        self.chunks[address] = chunk
        return address

    def text_of(self, value: Json) -> bytes:
        """The value's JSON text, with long parts replaced by holes."""
        if isinstance(value, str):
            return self._string(value)
        if isinstance(value, dict):
            entries = [self._key(key) + b":" + self.text_of(item) for key, item in value.items()]
            return b"{%b}" % self._fold(entries, b",")
        if isinstance(value, list | tuple):
            return b"[%b]" % self._fold([self.text_of(item) for item in value], b",")
        if type(value) is int:
            return b"%d" % value  # Several times as quick as the encoder.
        return _to_json(value).encode()

    def _key(self, key: Json) -> bytes:
        if isinstance(key, str):
            return self._string(key)
        if key is None or isinstance(key, int | float):
            return self._string(_to_json(key))
        raise TypeError(f"a key is of type {type(key).__name__}")

    def _string(self, value: str) -> bytes:
        if len(value) <= _STRING_PIECE_CHARS:
            return b'"%b"' % self._shorten(_escaped(value))
        # Pieces limit a chunk's size, and let a growing string share its earlier pieces.
        starts = range(0, len(value), _STRING_PIECE_CHARS)
        pieces = [self._shorten(_escaped(value[at : at + _STRING_PIECE_CHARS])) for at in starts]
        return b'"%b"' % self._fold(pieces, b"")

    def _fold(self, items: list[bytes], separator: bytes) -> bytes:
        while sum(map(len, items)) + len(separator) * (len(items) - 1) >= _SMALLEST_BYTES:
            items = [self._shorten(separator.join(run)) for run in _runs(items)]
        return separator.join(items)

    def _shorten(self, text: bytes) -> bytes:
        return text if len(text) < _SMALLEST_BYTES else b"\x00" + self.keep(text).encode()


def _escaped(text: str) -> bytes:
    return _to_json(text)[1:-1].encode(errors="surrogatepass")


def _runs(items: list[bytes]) -> Iterator[list[bytes]]:
    start = size = 0
    for end, item in enumerate(items, start=1):
        size += len(item)
        # Longer items are likelier to end a group, so groups are similar in bytes, not in items.
        if size >= _LARGEST_BYTES or (
            size >= _SMALLEST_BYTES and zlib.crc32(item) % _USUAL_BYTES < len(item)
        ):
            yield items[start:end]
            start, size = end, 0
    if start < len(items):
        yield items[start:]
