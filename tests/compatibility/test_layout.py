"""The tags, keys and defaults of all that is stored, whatever the classes come to be called.

A line of layout.txt is kept for ever. `python -m tests.compatibility.test_layout` adds new ones.
"""

import inspect
from pathlib import Path
from typing import get_args

from pydantic import BaseModel
from pydantic_core import to_json

from perdure_protocol import limits, stored_names
from perdure_protocol.checkpoint_file import Checkpoint
from perdure_protocol.events import Archive, Summary
from perdure_protocol.jobs import Job
from perdure_protocol.recording import Recording
from perdure_protocol.store_records import OutputBatch, StoredFact
from perdure_protocol.values import Change

PINNED = Path(__file__).with_name("layout.txt")
ROOTS = {"job": Job, "archive": Archive, "summary": Summary, "change": Change}
ROOTS |= {"checkpoint": Checkpoint, "fact": StoredFact, "output": OutputBatch}
ROOTS |= {"recording": Recording}
# The numbers that shape what is stored, where no recorded run comes near them.
LIMITS = ["ERROR_CHARS_PER_BLOCK", "ITEM_MARK_CHARS", "REMEMBERED_GRAPHS", "SUMMARY_REASON_CHARS"]


def models_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from models_in(argument)


def described(path, model):
    """Each field's line, under a path of keys from a tag or a root; and the records inside it."""
    model.model_rebuild()
    for name, field in model.model_fields.items():
        key = f"{path}.{field.serialization_alias or name}"
        default = "{}" if isinstance(field.default, BaseModel) else None
        line = (
            key if field.is_required() else f"{key} = {default or to_json(field.default).decode()}"
        )
        yield line, key, list(models_in(field.annotation))


def layout(pinned):
    """A record with no tag is described once: where it is pinned, or else where it is first met."""
    homes = {line.partition(" ")[0].rpartition(".")[0] for line in pinned}
    lines, seen, pending = set(), set(), list(ROOTS.items())
    while pending:
        path, model = min(pending, key=lambda each: each[0] not in homes)
        pending.remove((path, model))
        if model not in seen:
            seen.add(model)
            lines.add(path)
            for line, key, inside in described(path, model):
                lines.add(line)
                pending += [(getattr(inner, "tag", key), inner) for inner in inside]
    names = {name: value for name, value in vars(stored_names).items() if name.isupper()}
    names |= {name: getattr(limits, name) for name in LIMITS}
    return lines | {f"{name} = {value!r}" for name, value in names.items()}


def test_nothing_stored_has_changed_its_name_or_its_default_by_accident():
    pinned = set(PINNED.read_text().splitlines())
    assert layout(pinned) == pinned


if __name__ == "__main__":
    kept = set(PINNED.read_text().splitlines()) if PINNED.exists() else set()
    PINNED.write_text("".join(f"{line}\n" for line in sorted(kept | layout(kept))))
