"""Keeps a framework from hiding or repeating an effect.

Frameworks catch what a node or a tool raises. They retry it, or turn it into text for a model,
which then calls the tool again. After a timeout, either would pay twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Self

from perdure.adapters.options import EffectOptions
from perdure_protocol.errors import (
    Abstained,
    Fail,
    InvalidValue,
    NotDone,
    PermanentError,
    RetryAfter,
)
from perdure_strategies.graph.questions import Asking

_FOR_PERDURE = (NotDone, RetryAfter, PermanentError, Fail)
_SAY_NOT_DONE = (NotDone, RetryAfter, Fail, Asking)
"""An effect that raises one of these is recorded as not done."""


class Escape(BaseException):
    """Unwinds the framework, past every `except Exception` in it. The gate has the cause."""


class Gate:
    """Watches one attempt at a node. Run the framework inside `with gate`, and the user's function
    inside `with gate.call()`.

    On leaving, it raises what Perdure's rules for effects need: the function's own error if its
    outcome is unknown, and else `NotDone` or `Abstained` if it did not act.

    With no `effect`, the function is safe to repeat, and the framework may handle its errors.
    `harmless` are the framework's own ways to say that nothing was done.
    """

    def __init__(
        self, effect: EffectOptions | None, harmless: tuple[type[BaseException], ...] = ()
    ) -> None:
        self.is_effect = effect is not None
        self._harmless = (*harmless, *(effect or {}).get("not_done", ()))
        self._fate: Literal["not_done", "unknown", "done"] = "not_done"
        self._cause: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception | Escape | Asking | Fail | BaseExceptionGroup | None):
            return  # Such as a cancel, which Perdure sees for itself.
        last = self._cause or error
        says_not_done = isinstance(last, _SAY_NOT_DONE)
        if self.is_effect and self._fate == "done" and says_not_done:
            told = last if isinstance(last, Asking) else repr(last)
            raise RuntimeError(f"it returned, and then came {told}") from last
        if self.is_effect and self._fate == "not_done" and not says_not_done:
            if isinstance(last, PermanentError | InvalidValue):
                raise NotDoneForGood(str(last)) from last
            if self._cause is None and error is not None:
                raise NotDone(f"{type(error).__name__}: {error}") from error
        if self._cause is not None:  # Even if something has swallowed the Escape.
            raise self._cause from self._cause.__cause__
        if not self.is_effect:
            return
        if self._fate == "unknown":  # The framework gave up on the function, as at a timeout.
            raise RuntimeError("it was cut short before it returned") from error
        if self._fate == "not_done" and error is None:
            raise Abstained("it did not act")

    @contextmanager
    def call(self) -> Iterator[None]:
        self.begin()
        try:
            yield
        except BaseException as error:
            self.raised(error)
            raise
        self.returned()

    # The parts of `call`, for a framework that has only hooks around the function.

    def begin(self) -> None:
        if self.is_effect and (self._fate != "not_done" or self._cause is not None):
            raise self.stop(RuntimeError("it was called a second time, which was prevented"))
        self._fate = "unknown"

    def returned(self, *, acted: bool = True) -> None:
        self._fate = "done" if acted else "not_done"

    def raised(self, error: BaseException) -> None:
        """Returns if the framework may handle the error."""
        if isinstance(error, self._harmless) and self._cause is None:
            self._fate = "not_done"
        elif isinstance(error, _FOR_PERDURE) or (self.is_effect and isinstance(error, Exception)):
            raise self.stop(error) from error

    def stop(self, cause: BaseException) -> Escape:
        """What to raise to end the attempt with `cause`, whatever the framework would do."""
        self._cause = self._cause or cause
        return Escape()


class NotDoneForGood(NotDone, PermanentError):
    """It did not act, and no retry would help."""
