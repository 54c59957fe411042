"""Labels: the names and values by which runs are found."""

import re
from collections.abc import Mapping
from enum import Enum
from typing import TypeAlias
from uuid import UUID

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Record, digest

LabelValues: TypeAlias = Mapping[str, str | int | UUID | Enum | None]
"""Labels as a user gives them. One whose value is None or empty is left out."""

_NAME = re.compile(rf"\w[\w.-]{{0,{limits.LABEL_NAME_CHARS - 1}}}")


class DerivedLabels(Record):
    """What a strategy's `labels=` made of the state."""

    values: dict[str, str] = {}
    problem: str | None = None
    """Why it made none. The run then keeps those that it had."""

    @property
    def mark(self) -> str:
        """By this a job tells its worker what the run has, so that only a change is reported."""
        told = self.problem or self.values
        return digest(told)[:8] if told else ""


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidValue(
            f"{str(name)[:80]!r} is not a label's name. That is a word of up to "
            f"{limits.LABEL_NAME_CHARS} letters, digits, dots, dashes and underscores."
        )
    return name


def checked_labels(given: object) -> dict[str, str]:
    """Labels as they are compared, so that 1234 in a state is "1234" on a command line."""
    if not isinstance(given, Mapping):
        kind = "None" if given is None else f"a {type(given).__name__}"
        raise InvalidValue(f'Labels are a dict, such as {{"order": 1234}}, and not {kind}.')
    labels = {checked_name(name): _text(name, value) for name, value in given.items()}
    if len(labels := {name: text for name, text in labels.items() if text}) > limits.LABELS:
        raise InvalidValue(f"There are {len(labels)} labels, and the limit is {limits.LABELS}.")
    return labels


def _text(name: str, given: object) -> str:
    if (value := given.value if isinstance(given, Enum) else given) is None:
        return ""
    if not isinstance(value, str | int | UUID):
        raise InvalidValue(
            f"Label '{name}' is a {type(value).__name__}. Make it text, a whole number or a UUID."
        )
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if len(text) > limits.LABEL_CHARS or not text.isprintable():
        raise InvalidValue(
            f"Label '{name}' must be one line of at most {limits.LABEL_CHARS} printable characters."
        )
    return text
