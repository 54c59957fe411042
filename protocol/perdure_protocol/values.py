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
    unseen = [part]
    while unseen:
        if isinstance(part := unseen.pop(), Handle):
            if part.ref is not None:
                yield split_ref(part.ref)[0] if "#" in part.ref else part.ref
        elif isinstance(part, Record):
            unseen += filter(None, reversed(vars(part).values()))
        elif isinstance(part, list | dict):
            values = reversed(part.values() if isinstance(part, dict) else part)
            unseen += [value for value in values if isinstance(value, Record)]
