"""Rebuilds a large value from the changes that define it."""

from collections.abc import Awaitable, Callable

from perdure_protocol import patches
from perdure_protocol.records import Json
from perdure_protocol.values import Change, Handle, split_ref

_REMEMBERED_VALUES = 4


class Values:
    """It remembers the last few, since the next is most often one change away."""

    def __init__(self) -> None:
        self._values: dict[str, Json] = {}

    async def of(self, handle: Handle, change_of: Callable[[str], Awaitable[Change]]) -> Json:
        """Do not change what this returns: values share their parts."""
        if handle.ref is None:
            return handle.value
        ref: str | None = handle.ref
        way: list[Change] = []
        while ref is not None and split_ref(ref)[0] not in self._values and "#" not in ref:
            way.append(await change_of(ref))
            ref = way[-1].base
        value = None
        if ref is not None:
            whole, index = split_ref(ref)
            value = (
                self._values[whole]
                if index is None
                else (await self.of(Handle(ref=whole), change_of))[index]
            )
        for change in reversed(way):
            value = patches.apply(value, change.patch)
        if "#" not in handle.ref:
            self._values.pop(handle.ref, None)
            self._values[handle.ref] = value
            if len(self._values) > _REMEMBERED_VALUES:
                del self._values[next(iter(self._values))]
        return value
