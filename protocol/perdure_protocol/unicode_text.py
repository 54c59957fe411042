"""Refuses text that Python can hold and UTF-8 cannot, before it reaches Temporal or the store."""

import json

from perdure_protocol.errors import InvalidValue


def check_text(value: object, what: str) -> None:
    """Raises InvalidValue if a string, or any string or key in some JSON, has a lone surrogate."""
    try:
        json.dumps(value, ensure_ascii=False, skipkeys=True, default=lambda _: None).encode()
    except UnicodeEncodeError as error:
        raise not_unicode(error, what) from None


def not_unicode(error: UnicodeEncodeError, what: str) -> InvalidValue:
    return InvalidValue(
        f"{what} is not valid Unicode: it has the lone surrogate "
        f"\\u{ord(error.object[error.start]):04x}, which is half of a character or a byte that is "
        "not UTF-8. Remove it, or give the whole character."
    )
