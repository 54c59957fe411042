"""Builds the `perdure` command from the modules that hold its subcommands."""

import gc
import sys
import threading
from importlib import import_module
from io import TextIOWrapper

import typer

from perdure.cli import targets

# The modules of this package that define `commands`, in the order that the help lists them.
GROUPS = [
    "demo",
    "start",
    "worker",
    "inspect",
    "totals",
    "watch",
    "control",
    "publish",
    "rollback",
    "schedule",
    "storage",
    "versions",
    "replay",
    "graph",
    "server",
    "doctor",
    "api",
]

_BRIEF_SECONDS = 2


def build_app(wanted: str | None = None) -> typer.Typer:
    """Builds the app. Commands are slow to build, so it adds only the group that has `wanted`."""
    app = typer.Typer(
        help="Run an agent's strategy as a Temporal workflow that survives crashes and redeploys.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # They would print local variables, and so secrets.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    groups = []
    for name in GROUPS:
        groups.append(group := import_module(f"perdure.cli.{name}").commands)
        if any(each.name == wanted for each in group.registered_commands):
            groups = [group]
            break
    for group in groups:
        app.add_typer(group)
    return app


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # A model may write what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Most commands spend their time on imports, whose objects all live until exit. Garbage
    # collection, during the imports and again at exit, would take a fifth of that time.
    gc.disable()
    lasting = threading.Timer(_BRIEF_SECONDS, gc.enable)
    lasting.daemon = True
    lasting.start()
    try:
        build_app(*sys.argv[1:2])(prog_name="perdure")
    finally:
        if not targets.loaded:  # A user's objects may need finalizing, as an open file does.
            gc.freeze()
