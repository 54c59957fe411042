"""Provides the `command` decorator, and the parameters that many commands share."""

import functools
import getpass
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn, TypeVar

import typer

from perdure.cli import output
from perdure_protocol.errors import PerdureError
from perdure_protocol.unicode_text import check_text

F = TypeVar("F", bound=Callable[..., Any])

_TARGET = "file.py, file.py:name, module or module:name."
# These may name a file, and a file's name need not be UTF-8. JSON is checked as it is read.
_PATHS = {"target", "targets", "file", "against", "input", "edit", "answer", "message", "changes"}
_PATHS |= {"send", "files"}

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]
Target = Annotated[str, typer.Argument(metavar="TARGET", help=_TARGET)]
Targets = Annotated[list[str], typer.Argument(metavar="TARGET...", help=_TARGET)]
OfStrategy = Annotated[str | None, typer.Option(metavar="NAME", help="Only of this strategy.")]
OfCause = Annotated[str | None, typer.Option(metavar="ID", help="Only of this one of `causes`.")]
By = Annotated[
    str | None, typer.Option("--by", metavar="WHO", help="For the log. By default your login name.")
]


def command(group: typer.Typer, name: str | None = None) -> Callable[[F], F]:
    """Adds a function, sync or async, as a command. A PerdureError ends it with exit 1."""

    def add(function: F) -> F:
        @functools.wraps(function)
        def guarded(**arguments: Any) -> None:
            output.start_logging()
            try:
                for parameter, value in arguments.items():
                    if parameter not in _PATHS:
                        for each in value if isinstance(value, list | tuple) else [value]:
                            check_text(each, f"The argument '{output.one_line(each, 40)}'")
                if inspect.iscoroutinefunction(function):
                    import asyncio

                    asyncio.run(function(**arguments))
                else:
                    function(**arguments)
            except KeyboardInterrupt:
                raise typer.Exit(130) from None
            except Exception as error:
                if (message := _explained(error)) is None:
                    raise
                fail(message)

        group.command(name or function.__name__)(guarded)
        return function

    return add


def fail(message: str) -> NoReturn:
    output.note(message)
    raise typer.Exit(1)


def who(by: str | None) -> str | None:
    try:
        return by or getpass.getuser()
    except (OSError, KeyError):  # A container's user may have no name.
        return None


def _explained(error: BaseException) -> str | None:
    """The message for an expected error, or None for a bug in Perdure."""
    if isinstance(error, BaseExceptionGroup):
        return _explained(error.exceptions[0])
    if isinstance(error, PerdureError):
        return str(error)
    service = sys.modules.get("temporalio.service")
    if service and isinstance(error, service.RPCError):
        return f"Temporal did not take the request: {error}. `perdure doctor` may say why."
    return None
