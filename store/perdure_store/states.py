"""Loads the states that a job refers to, and turns its new states into handles and changes."""

import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_core import to_json

from perdure_protocol import limits, patches
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, deeper_than
from perdure_protocol.values import Change, Handle, StoredValue, split_ref
from perdure_store.blob_store import BlobStore
from perdure_store.stored_values import pack

_CACHE_BYTES = 64 * limits.MB
_SPARE_BYTES = 16 * limits.MB  # As JSON. Loaded rows take about ten times that.
_ESTIMATED_FROM_BYTES = 32 * limits.KB
_CACHE_ENTRY_BYTES = 1 * limits.KB  # Python's memory overhead for even the smallest value.
# An input or a message may be nested to the limit, and then be put in a field or a map's item.
_SAVED_DEPTH = limits.JSON_DEPTH + 8


class StateCache:
    """A worker's recent large states. A reference always means one value, so none goes stale."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[Json, int]] = OrderedDict()
        self._size = 0
        self._spares: OrderedDict[str, tuple[object, int]] = OrderedDict()
        self._spare_size = 0

    def get(self, ref: str) -> Json:
        if ref not in self._entries:
            return None
        self._entries.move_to_end(ref)
        return self._entries[ref][0]

    def size(self, ref: str) -> int:
        return self._entries[ref][1] - _CACHE_ENTRY_BYTES if ref in self._entries else 0

    def put(self, ref: str, value: Json, size: int, *, replaces: str | None = None) -> None:
        if replaces and replaces in self._entries:  # Evict first: only a retry or branch needs it.
            self._entries.move_to_end(replaces, last=False)
        if ref not in self._entries:
            self._entries[ref] = value, size + _CACHE_ENTRY_BYTES
            self._size += size + _CACHE_ENTRY_BYTES
        while self._size > _CACHE_BYTES and len(self._entries) > 1:
            self._size -= self._entries.popitem(last=False)[1][1]

    def spare(self, ref: str) -> Any:
        return self._spares.get(ref, (None, 0))[0]

    def leave_spare(self, ref: str, spare: object, size: int, *, replaces: str | None) -> None:
        for old in (ref, replaces or ref):
            self._spare_size -= self._spares.pop(old, (None, 0))[1]
        self._spares[ref] = spare, size + _CACHE_ENTRY_BYTES
        self._spare_size += size + _CACHE_ENTRY_BYTES
        while self._spare_size > _SPARE_BYTES and len(self._spares) > 1:
            self._spare_size -= self._spares.popitem(last=False)[1][1]


class States:
    """The states of one job. What `load` returns is shared, and must not be changed."""

    def __init__(
        self,
        run_id: str,
        fetch: Callable[[Handle], Awaitable[Json]],
        cache: StateCache,
        blobs: BlobStore | None,
    ) -> None:
        self._run_id, self._fetch, self._cache, self._blobs = run_id, fetch, cache, blobs
        self._loaded: dict[str, Json] = {}
        self._made: dict[str, tuple[Change, Json, int]] = {}

    async def load(self, handle: Handle) -> Json:
        if handle.ref is not None and (whole := split_ref(handle.ref)[0]) not in self._loaded:
            value = self._cache.get(whole)
            if value is None:
                value = await self._fetch(Handle(ref=whole))
                self._cache.put(whole, value, len(to_json(value)))
            self._loaded[whole] = value
        return self.loaded(handle)

    def loaded(self, handle: Handle) -> Json:
        """A value that this job has already loaded or saved."""
        if handle.ref is None:
            return handle.value
        whole, index = split_ref(handle.ref)
        return self._loaded[whole] if index is None else self._loaded[whole][index]

    def save(self, value: Json, base: Handle | None, *, lean: bool = False) -> Handle:
        """Returns `base` itself if the value is the same."""
        patch: patches.Patch = [["set", [], value]]
        if base is not None:
            patch = patches.diff(self.loaded(base), value, splice_text=True)
        if base is not None and not patch:
            return base
        size = self._size(value, base, patch)
        too_deep = any(deeper_than(operation[-1], _SAVED_DEPTH) for operation in patch)
        if size > limits.STATE_BYTES or too_deep:
            raise InvalidValue(
                f"a state holds at most {limits.STATE_BYTES // limits.MB} MB, nested at most "
                f"{limits.JSON_DEPTH} deep. Keep bulk data elsewhere, and its address in the state"
            )
        if size <= limits.INLINE_STATE_BYTES and not lean:
            return Handle(value=value)
        origin = base.ref if base else None
        patch = patch if origin else [["set", [], value]]
        ref = hashlib.sha256(to_json([origin, patch])).hexdigest()[:24]
        self._made[ref] = Change(ref=ref, base=origin, patch=patch), value, size
        self._loaded[ref] = value
        return Handle(ref=ref)

    def size(self, ref: str) -> int:
        """The JSON size of a named state, or 0 if that is not known."""
        return self._made[ref][2] if ref in self._made else self._cache.size(ref)

    def spare(self, handle: Handle) -> Any:
        """The objects that a step left of this state, or None. Whoever uses them checks them."""
        return handle.ref and self._cache.spare(handle.ref)

    def leave_spare(self, handle: Handle, spare: object, *, replaces: Handle) -> None:
        """Keeps some objects of a state for the next step, which then need not build them."""
        # One of a map's items has no size of its own until it changes.
        if (ref := handle.ref) is not None and (size := self.size(ref)):
            self._cache.leave_spare(ref, spare, size, replaces=replaces.ref)

    def _size(self, value: Json, base: Handle | None, patch: patches.Patch) -> int:
        """The value's JSON size. Far from both limits it is estimated, to save serializing it."""
        if base and base.ref and (before := self._cache.size(base.ref)) > _ESTIMATED_FROM_BYTES:
            size = before + patches.growth(self.loaded(base), patch)
            if _ESTIMATED_FROM_BYTES < size < limits.STATE_BYTES // 2:
                return size
        return len(to_json(value))

    async def restate(self, ref: str) -> None:
        """Records a value in full, so that it no longer depends on earlier changes."""
        value = await self.load(Handle(ref=ref))
        self._made[ref] = Change(ref=ref, patch=[["set", [], value]]), value, 0

    def pending(self) -> list[Json]:
        return [dict(change) for change, _, _ in self._made.values()]

    def discard(self) -> None:
        self._made.clear()

    async def changes(self, *, crowd: int = 0) -> StoredValue | None:
        if not self._made:
            return None
        most = min(limits.PAYLOAD_BYTES, limits.CROWD_BYTES // (crowd + 1))
        stored = await pack(self.pending(), self._run_id, self._blobs, most=most)
        for ref, (change, value, size) in self._made.items():
            if size:
                self._cache.put(ref, value, size, replaces=change.base)
        return stored
