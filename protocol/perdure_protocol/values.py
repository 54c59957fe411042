"""Handles and changes, which let the machine pass states around without looking inside them."""

from collections.abc import Iterator

from perdure_protocol.patches import Patch
from perdure_protocol.records import Json, Record


class Handle(Record):
    """A small value itself, or a reference to a large one, rebuilt from the run's changes."""

    value: Json = None
    ref: str | None = None

    def item(self, index: int) -> "Handle":
        if self.ref is None:
            return Handle(value=self.value[index])
        return Handle(ref=f"{self.ref}#{index}")


class Change(Record):
    """Defines the value `ref` as `patch` applied to the value `base`, or to null with no base."""

    ref: str
    base: str | None = None
    patch: Patch


class StoredValue(Record):
    """Some JSON, held either inline in `value` or in the store under `address`."""

    value: Json = None
    address: str | None = None


def split_ref(ref: str) -> tuple[str, int | None]:
    """The name of a whole value, and the index if `ref` names one of its items."""
    whole, _, index = ref.partition("#")
    return (whole, int(index)) if index.isdecimal() else (ref, None)


def refs_in(part: object) -> Iterator[str]:
    """The names of the whole values that some records refer to."""
    if isinstance(part, Handle):
        if part.ref is not None:
            yield split_ref(part.ref)[0]
    elif isinstance(part, Record):
        for value in vars(part).values():
            yield from refs_in(value)
    elif isinstance(part, list | dict):
        for value in part.values() if isinstance(part, dict) else part:
            if isinstance(value, Record):
                yield from refs_in(value)
