"""Reads what users hand to the command: JSON on the command line, in a file or from a pipe."""

import json
import os
import sys
from typing import Any, NoReturn

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.unicode_text import check_text, not_unicode

JSON_METAVAR = "JSON|@FILE|-"


def read_json(given: str, what: str, *, most: int = limits.STATE_BYTES) -> Any:
    """The value of an option that is JSON itself, `@FILE`, or `-` for standard input."""
    if given == "-" or given.startswith("@"):
        return parsed(*_text_of(given.removeprefix("@"), most))
    if given.endswith(".json") and os.path.isfile(given):
        raise InvalidValue(f"{what} takes JSON. To read it from that file, write @{given}.")
    try:
        return parsed(decoded(os.fsencode(given), what), what)
    except UnicodeEncodeError as error:
        raise not_unicode(error, what) from None


def read_object(given: str, what: str) -> dict[str, Any]:
    value = read_json(given, what)
    if not isinstance(value, dict):
        raise InvalidValue(f'{what} must be a JSON object, such as {{"field": "value"}}.')
    return value


def read_json_file(path: str, *, most: int) -> Any:
    """A file that Perdure wrote. It has NaN or Infinity wherever a state or a schema did."""
    return parsed(*_text_of(path, most), constants=True)


def _text_of(path: str, most: int) -> tuple[str, str]:
    """A file's text, and what to call the file in an error."""
    name = "Standard input" if path == "-" else path
    return decoded(read_bytes(path, most=most), name), name


def read_bytes(path: str, *, most: int) -> bytes:
    try:
        if path == "-":
            data = sys.stdin.buffer.read(most + 1)
        else:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read(most + 1)
    except OSError as error:
        raise InvalidValue(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > most:
        name = "Standard input" if path == "-" else path
        raise InvalidValue(f"{name} is over the limit of {most // limits.MB} MB.")
    return data


def decoded(data: bytes, name: str) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise InvalidValue(
            f"{name} is not {error.encoding.upper()} text (at byte {error.start}). "
            "Save it as UTF-8."
        ) from None


def parsed(source: str, name: str, *, constants: bool = False) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise InvalidValue(f"{name} is not valid JSON: it has {constant}, which JSON does not.")

    if not source.strip():
        raise InvalidValue(f"{name} is empty, where JSON was expected.")
    try:
        value = json.loads(source, parse_constant=None if constants else refuse)
        check_text(value, name)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        cause = error.msg.removesuffix(" at")
        raise InvalidValue(f"{name} is not valid JSON: {cause} at {place}.") from None
    except RecursionError:
        raise InvalidValue(f"{name} may be nested at most {limits.JSON_DEPTH} deep.") from None
    except ValueError:
        raise InvalidValue(f"{name} has a number that is too long to read.") from None
    return value
