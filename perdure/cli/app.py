"""Puts the groups of commands together."""

from importlib import import_module

import typer

# Each names a module of this package that has a `commands`. Their order is that of the help.
GROUPS = [
    "serving",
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
    app(prog_name="perdure")
