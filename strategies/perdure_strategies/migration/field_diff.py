"""Compares two normalized state schemas, field by field and at any depth.

An old schema may come from a file, so nothing here assumes that it is well formed.
"""

import json
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Literal

from perdure_protocol.errors import InvalidValue
from perdure_protocol.normal_form import entry, own_part
from perdure_protocol.records import Json, Record
from perdure_protocol.state_schema import MEMBERS

Path = tuple[str, ...]
ITEMS, VALUES = "[]", "{}"
"""Path parts that stand for each item of a list and each value of a dict."""

_Change = Literal["added", "removed", "renamed", "retyped"]

_MOST_PARTS = 100_000
_MOST_DEPTH = 200
_ANY = "any"
_BOUNDS = ("format", "pattern", "multipleOf", "uniqueItems", "prefixItems", "decimal_places")
_ALIKE = 0.6


class FieldChange(Record):
    change: _Change
    graph: str
    """The block whose state it is, or "" for the outermost."""
    path: Path
    to: str | None = None
    """The name that a removed field likely has now."""
    old_type: str | None = None
    new_type: str | None = None
    fits: bool
    """Whether every old state is still valid, with nothing lost."""

    @property
    def name(self) -> str:
        return ".".join(self.path).replace(f".{ITEMS}", ITEMS).replace(f".{VALUES}", VALUES)


@dataclass
class _Field:
    types: set[str] = field(default_factory=set)
    required: bool = False
    open: bool = False
    """The object keeps keys that it does not declare."""
    own: set[str] = field(default_factory=set)
    """Perdure's own models that this field's type is or extends."""

    @property
    def type(self) -> str:
        return " or ".join(sorted(self.types))

    def takes(self, old: "_Field") -> bool:
        def taken(kind: str) -> bool:
            plain = kind.partition(" ")[0]
            wider = {kind, plain, _ANY, *(["number"] if plain == "integer" else [])}
            return not wider.isdisjoint(self.types)

        return all(map(taken, old.types))


def compare(old_schema: Json, new_schema: Json, graph: str = "") -> list[FieldChange]:
    old, new = _fields(old_schema, {}), _fields(new_schema, {})
    # Where both schemas use the same Perdure model, its fields are not the user's change.
    ours = {path: old[path].own & new[path].own for path in old.keys() & new.keys()}
    old, new = _fields(old_schema, ours), _fields(new_schema, ours)

    def named(path: Path, other: dict[Path, _Field]) -> bool:
        """Whether `path` is a named field that `other` lacks, in an object that both have."""
        around = other.get(path[:-1])
        inside_object = around is not None and "object" in around.types
        return path not in other and path[-1] not in (ITEMS, VALUES) and inside_object

    gone = [path for path in old if path and named(path, new)]
    added = [path for path in new if path and named(path, old)]
    found = []

    def note(change: _Change, path: Path, fits: bool, now: Path | None = None) -> None:
        was, becomes = old.get(path), new.get(now or path)
        found.append(
            FieldChange(
                change=change,
                graph=graph,
                path=path,
                to=now[-1] if now else None,
                old_type=was.type if was else None,
                new_type=becomes.type if becomes else None,
                fits=fits,
            )
        )

    for path in gone:
        if new[path[:-1]].open:
            note("removed", path, True)
        elif (now := _successor(path, gone, added, old, new)) is not None:
            added.remove(now)
            note("renamed", path, False, now)
        else:
            note("removed", path, False)
    for path in added:
        note("added", path, not new[path].required)
    for path in (path for path in old if path in new):
        if old[path].types != new[path].types:
            note("retyped", path, new[path].takes(old[path]))
    return found


def _successor(
    path: Path,
    gone: list[Path],
    added: list[Path],
    old: dict[Path, _Field],
    new: dict[Path, _Field],
) -> Path | None:
    """Guesses a removed field's new name: a sibling with a similar name, or alone of its type."""
    beside = [each for each in added if each[:-1] == path[:-1]]
    scores = {each: SequenceMatcher(None, path[-1], each[-1]).ratio() for each in beside}
    if scores and max(scores.values()) >= _ALIKE:
        return max(scores, key=scores.__getitem__)
    rivals = [
        each for each in gone if each[:-1] == path[:-1] and old[each].types == old[path].types
    ]
    typed = [each for each in beside if new[each].types == old[path].types]
    return typed[0] if len(typed) == len(rivals) == 1 else None


def _fields(schema: Json, ours: dict[Path, set[str]]) -> dict[Path, _Field]:
    definitions = entry(schema, "$defs", dict)
    found: dict[Path, _Field] = {}
    pending: list[tuple[Path, Json, tuple[str, ...], bool]] = [((), schema, (), True)]
    for count, (path, part, within, alone) in enumerate(pending):
        if count > _MOST_PARTS or len(path) + len(within) > _MOST_DEPTH:
            raise InvalidValue("The schema of a state is too large or too deep to compare.")
        this = found.setdefault(path, _Field())
        if reference := entry(part, "$ref", str):
            if reference in within:  # A recursive model, already described further up.
                this.types.add("object")
            else:
                defined = definitions.get(reference.rpartition("/")[2])
                pending.append((path, defined, (*within, reference), alone))
        elif choices := entry(part, "anyOf", list):
            # In a union of several models, no field counts as required.
            models = sum(bool(entry(choice, "$ref", str)) for choice in choices)
            pending += [(path, choice, within, alone and models < 2) for choice in choices]
        elif isinstance(part, dict):
            this.types |= _types(part)
            own, own_fields = own_part(part)
            this.own |= {str(own)} if own else set()
            this.open |= bool(part.get("additionalProperties"))
            for name, inner in entry(part, "properties", dict).items():
                if name in own_fields and str(own) in ours.get(path, ()):
                    continue
                required = alone and name in entry(part, "required", list)
                found.setdefault((*path, name), _Field()).required = required
                pending.append(((*path, name), inner, within, True))
            for key, mark in (("items", ITEMS), ("additionalProperties", VALUES)):
                if inner := entry(part, key, dict):
                    pending.append(((*path, mark), inner, within, True))
        else:
            this.types.add(_ANY)
    return found


def _types(part: dict[str, Json]) -> set[str]:
    kind = entry(part, "type", str) or _ANY
    if members := entry(part, MEMBERS, dict):
        return {f"{kind} {name}={json.dumps(value)}" for name, value in members.items()}
    if values := entry(part, "enum", list):
        return {f"{kind} {json.dumps(value)}" for value in values}
    keys = (
        key
        for key in sorted(part)
        if key in _BOUNDS or "min" in key.lower() or "max" in key.lower()
    )
    bounds = ", ".join(f"{key}={json.dumps(part[key])}" for key in keys)
    return {f"{kind} ({bounds})" if bounds else kind}
