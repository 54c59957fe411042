"""Puts the groups of commands together."""

import gc
import sys
from importlib import import_module
from io import TextIOWrapper

import typer

from perdure.cli import targets

# Each names a module of this package that has a `commands`. Their order is that of the help.
GROUPS = [
    "demo",
    "starting",
    "serving",
    "reading",
    "watching",
    "steering",
    "rewinding",
    "keeping",
    "versions",
    "drawing",
    "server",
    "doctor",
    "api",
]

app = typer.Typer(
    help="Run an agent's strategy as a Temporal workflow that survives crashes and redeploys.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, and so secrets.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for group in GROUPS:
    app.add_typer(import_module(f"perdure.cli.{group}").commands)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # A model may write what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Most commands are little but imports, whose objects all live to the end. Looking among them
    # for garbage, as they load and again at exit, would take a fifth of such a command's time.
    gc.set_threshold(100_000)
    try:
        app(prog_name="perdure")
    finally:
        if not targets.loaded:  # A user's objects may need finalizing, as an open file does.
            gc.freeze()
