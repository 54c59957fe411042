"""Prints a table that looks like `output.table`'s, in a small part of the time that rich takes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

from perdure.cli import output

_GAP = 2
_ROWS_AT_ONCE = 500


def show(headers: Sequence[str], rows: Iterable[Sequence[Text]]) -> None:
    """Make each cell with `output.text`."""
    screen = output.console()
    table = [[Text(header.upper(), "bold dim") for header in headers], *rows]
    needs = [[max(map(cell_len, cell.plain.split("\n"))) for cell in row] for row in table]
    widths = [max(column) for column in zip(*needs, strict=True)]
    room = max(len(widths), screen.width - _GAP * (len(widths) - 1))
    while (excess := sum(widths) - room) > 0:
        widest, second = sorted(widths)[:-3:-1]
        widths[widths.index(widest)] -= max(1, min(excess, widest - second))
    for start in range(0, len(table), _ROWS_AT_ONCE):
        batch = zip(table[start : start + _ROWS_AT_ONCE], needs[start:], strict=False)
        parts = [part for row, needed in batch for part in _row(screen, row, needed, widths)]
        with screen.capture() as captured:
            screen.print(Segments(parts), crop=False, end="")
        print(captured.get(), end="", file=screen.file, flush=True)


def _row(
    screen: Console, row: Sequence[Text], needs: list[int], widths: list[int]
) -> Iterator[Segment]:
    cells = map(_lines, [screen] * len(row), row, needs, widths)
    for line in zip_longest(*cells):
        blank = 0
        for cell, width in zip(line, widths, strict=True):
            if cell:
                yield Segment(" " * blank)
                yield from _styled(screen, cell)
                blank = -cell.cell_len
            blank += width + _GAP
        yield Segment.line()


def _lines(screen: Console, cell: Text, needed: int, width: int) -> list[Text]:
    if needed <= width and "\n" not in cell.plain:
        return [cell]
    lines = list(cell.wrap(screen, width, overflow="fold") if needed > width else cell.split())
    for line in lines:
        line.rstrip()
    return lines


def _styled(screen: Console, cell: Text) -> Iterable[Segment]:
    if screen.color_system is None:
        return [Segment(cell.plain)]
    if cell.spans:
        return cell.render(screen)
    return [Segment(cell.plain, screen.get_style(cell.style) if cell.style else None)]
