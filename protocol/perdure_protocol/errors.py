"""The exceptions that every layer shares. Each message names the cause and the fix."""

from collections.abc import Sequence


class PerdureError(Exception):
    """The base of all that Perdure raises. Its text is fit to show a user, with no traceback."""

    def __reduce__(self) -> tuple[object, ...]:
        """Lets it pass between a user's processes, whatever its subclass takes as arguments."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class DefinitionError(PerdureError):
    """A strategy cannot run as it is written. `problems` lists every fault that was found."""

    def __init__(self, strategy: str, problems: Sequence[str]) -> None:
        self.problems = list(problems)
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        lines = "".join(f"\n  - {problem}" for problem in problems)
        super().__init__(f"Strategy '{strategy}' has {count}:{lines}")


class InvalidValue(PerdureError):
    """An input, edit, answer or state does not fit its model, or is past a limit."""


class Unavailable(PerdureError):
    """Temporal, the store or a key is unavailable. Nothing is lost; work resumes once fixed."""


class Fail(BaseException):
    """Raise it in a node to close the run as `failed`. `except Exception` cannot swallow it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class NotDone(Exception):
    """Raise it in an effect that certainly did not happen, so that it is safe to try again."""


class Abstained(NotDone):
    """Says that an effect did nothing and needs no retry. The state is kept; the run goes on."""


class PermanentError(Exception):
    """Raise it in a node when no retry can help. The run takes the error edge, or blocks."""


class RetryAfter(Exception):
    """Raise it in a node to try again after a durable wait, without using up `retries`."""

    def __init__(self, seconds: float, reason: str = "asked to wait") -> None:
        super().__init__(reason)
        self.seconds = seconds

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.seconds, *self.args)
