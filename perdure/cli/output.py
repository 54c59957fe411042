"""Prints for the CLI: results to standard output, and remarks to standard error.

Text from users and models stays text: it is never read as markup, and its control characters are
shown as escapes, so that it cannot move the cursor or pass for something else.
"""

import functools
import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Cell: TypeAlias = "str | int | Text | None"

# Control characters except tab and newline, bidi marks, line separators, and lone surrogates.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_PIPE_COLUMNS = 1_000  # So that `grep` finds a row on one line.


def safe(value: object) -> str:
    """The value as text, with characters that could control a terminal escaped."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(value).replace("\r\n", "\n"))


def one_line(value: object, most: int | None = None) -> str:
    """Like `safe`, but also escapes newlines, and cuts the text to `most` characters."""
    line = safe(value).replace("\n", "\\n").replace("\t", " ")
    return line if most is None or len(line) <= most else f"{line[: most - 3]}..."


def say(line: object = "") -> None:
    print(safe(line), flush=True)


def note(line: object) -> None:
    print(safe(line), file=sys.stderr, flush=True)


def print_json(value: Any, *, compact: bool = False, ascii_only: bool = False) -> None:
    """Prints JSON, or records and whatever else pydantic can turn into it."""
    ascii_only = ascii_only or "utf" not in (sys.stdout.encoding or "utf").lower()
    print(to_json(value, indent=None if compact else 2, ascii_only=ascii_only), flush=True)


def to_json(value: Any, *, indent: int | None = None, ascii_only: bool = False) -> str:
    from pydantic_core import to_jsonable_python

    written = json.dumps(value, default=to_jsonable_python, indent=indent, ensure_ascii=ascii_only)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", written)


@functools.cache
def console(*, stderr: bool = False) -> "Console":
    """The rich console. Print only escaped text to it, as made by `text` and `table`."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_COLUMNS
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def text(value: object, style: str = "") -> "Text":
    from rich.text import Text

    return Text(safe(value), style=style)


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]], *, stderr: bool = False) -> None:
    """Prints a table. Make a cell with `text` to give it a style."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, header_style="bold dim", show_header=any(headers))
    for header in headers:
        made.add_column(header.upper(), overflow="fold")
    for row in rows:
        made.add_row(*map(_cell, row))
    with (screen := console(stderr=stderr)).capture() as captured:
        screen.print(made)
    print(*map(str.rstrip, captured.get().splitlines()), sep="\n", file=screen.file, flush=True)


def _cell(cell: Cell) -> "Text":
    if cell is None or isinstance(cell, str | int):
        return text("" if cell is None else one_line(cell))
    return cell


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record)).replace("\n", "\n    ")


def start_logging(level: int = logging.WARNING, *, stamped: bool = False) -> None:
    """Sends the log to standard error. Other libraries stay at WARNING whatever `level` is."""
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(levelname)s %(name)s: %(message)s" if stamped else "%(message)s"
    handler.setFormatter(_SafeFormatter(layout))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("perdure").setLevel(level)
