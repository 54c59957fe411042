"""Writes a record as a JSON file with a checksum, encrypted if there are keys, and reads it."""

import base64
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from perdure_protocol import formats
from perdure_protocol.errors import InvalidValue
from perdure_protocol.formats import R
from perdure_protocol.json_layout import layout_of, restored
from perdure_protocol.records import Json, explain


@dataclass(frozen=True)
class Envelope(Generic[R]):
    record: type[R]
    """Messages call the file by this class's name."""
    schema_version: int
    made_by: str
    telltale: str
    """A key that the other kinds of file lack."""
    advice: str = ""
    """For whoever has edited the file."""

    def write(self, record: R, encrypt: Callable[[bytes], bytes] | None) -> dict[str, Json]:
        document: dict[str, Json] = from_json(to_json(record.to_json()))
        if encrypt is None:  # No other writer can touch what is encrypted.
            document["layout"] = layout_of(document)
        document["checksum"] = _checksum(document)
        if encrypt is None:
            return document
        encrypted = base64.b64encode(encrypt(to_json(document))).decode()
        return {"schema_version": self.schema_version, "sealed": encrypted}

    def read(self, document: Json, decrypt: Callable[[bytes], bytes]) -> R:
        noun = self.record.__name__.lower()
        version = document.get("schema_version") if isinstance(document, dict) else None
        if not isinstance(version, int) or version < 1:
            raise InvalidValue(
                f"That is not a {noun}: it has no schema_version. Make one with `{self.made_by}`."
            )
        if version > self.schema_version:
            raise InvalidValue(
                f"The {noun} has schema_version {version}, and this Perdure reads up to "
                f"{self.schema_version}. Upgrade Perdure."
            )
        altered = InvalidValue(
            f"The {noun} does not match its checksum, so it was altered or damaged. A JSON writer "
            f"may have rounded a large integer. Export it again.{self.advice}"
        )
        if "sealed" in document:
            try:
                encrypted = base64.b64decode(document["sealed"], validate=True)
            except (ValueError, TypeError):
                raise altered from None
            return self.read(from_json(decrypt(encrypted)), decrypt)
        if (document := _as_written(document)) is None:
            raise altered
        if self.telltale not in document:
            raise InvalidValue(
                f"That is another kind of file, and not a {noun}. Make one with `{self.made_by}`."
            )
        formats.check_format(document.get("format"), f"The {noun}")
        try:
            return self.record.model_validate(from_json(to_json(document)))
        except ValidationError as error:
            raise InvalidValue(
                f"The {noun} is malformed: {explain(error)}. Make one with `{self.made_by}`."
            ) from None
        except ValueError as error:  # Nested too deep, or text that is not Unicode.
            raise InvalidValue(f"The {noun} is malformed: {error}.") from None


def _as_written(document: dict[str, Json]) -> dict[str, Json] | None:
    """Undoes what another JSON writer did to numbers and keys. None if anything else changed."""
    added = {key: document[key] for key in ("layout", "checksum") if key in document}
    content = {key: value for key, value in document.items() if key not in added}
    candidates = [document]
    with suppress(RecursionError, TypeError, ValueError):  # It is too deep, or not JSON.
        layout = added.get("layout")
        if isinstance(layout, str) and (exact := restored(content, layout)):
            candidates.insert(0, exact | added)
        return next((each for each in candidates if _checksum(each) == added.get("checksum")), None)
    return None


def _checksum(document: dict[str, Json]) -> str:
    """Detects accidental damage, not forgery. The file's indentation does not affect it."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    return "sha256:" + hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
