"""The log's quick table shows what rich's own table would."""

import io

import pytest
from rich.console import Console
from rich.text import Text

from perdure.cli import long_table, output

HEADERS = ["step", "node", "what"]


def rows():
    noted = output.text("")
    noted.append("failed", "red")
    noted.append("\n  in a note " + "of many words " * 9 + "end", "dim")
    return [
        [output.text(1), output.text(""), output.text("started", "bold")],
        [output.text(200), output.text("読む[17]/fetch-the-whole-page"), noted],
        [output.text(3), output.text("a"), output.text("x" * 100)],
        [output.text(4), output.text("b"), output.text("two\nlines")],
    ]


def shown(monkeypatch, table, **options):
    screen = Console(file=io.StringIO(), markup=False, highlight=False, **options)
    monkeypatch.setattr(output, "console", lambda stderr=False: screen)
    table(HEADERS, rows())
    return screen.file.getvalue()


@pytest.mark.parametrize("width", [1_000, 80, 41])
def test_the_layout_is_the_same_at_any_width_with_or_without_colour(monkeypatch, width):
    monkeypatch.setattr(long_table, "_ROWS_AT_ONCE", 2)
    plain = shown(monkeypatch, long_table.show, width=width, color_system=None)
    assert plain == shown(monkeypatch, output.table, width=width, color_system=None)
    options = {"force_terminal": True, "color_system": "standard", "no_color": False}
    coloured = shown(monkeypatch, long_table.show, width=width, **options)
    assert "\x1b[31mfailed" in coloured
    assert Text.from_ansi(coloured).plain.rstrip() == plain.rstrip()
