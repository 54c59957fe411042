"""The `perdure` command.

Every module here is imported to print `--help`, so each imports Temporal, pydantic, rich and the
client inside its commands, never at its top.
"""

from perdure.cli.app import main

__all__ = ["main"]
