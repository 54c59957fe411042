"""Decides when each fallback is asked, and whose reply counts.

A fallback starts when the model before it fails, or when all have been silent for their share of
the time. A silent model may only be slow, so its request goes on. The first to succeed wins, or in
a stream the first to show text, and the other requests are cancelled. A fallback that lost in
that way waits again, since the stream may yet hang.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeAlias

from perdure_protocol.errors import PermanentError, RetryAfter
from perdure_strategies.agents.models import Model, ModelFault, ModelRefused, ModelReply, Restart

logger = logging.getLogger("perdure.models")

FAULTS = (ModelFault, RetryAfter, PermanentError)
# Shares shrink as time runs out. Without a floor, any pause near the end would start a fallback.
_SMALLEST_SHARE = 0.05

Heard: TypeAlias = Callable[[str], None]
"""Called when a request begins and for each piece of its reply, with any text that is to show."""


class Race:
    """The requests to a model and its fallbacks. Each is known by its place among those started."""

    def __init__(
        self,
        models: Sequence[Model],
        ask: Callable[[Model, Heard], Coroutine[Any, Any, ModelReply]],
        on_text: Callable[[str], None] | None,
        deadline: float | None,
    ) -> None:
        self._waiting, self._ask = list(models), ask
        self._on_text, self._deadline = on_text, deadline
        self._now = asyncio.get_running_loop().time
        self._began = self._heard_at = self._now()
        self._asked: list[Model] = []
        self._started: list[asyncio.Task[ModelReply]] = []
        self._running: set[int] = set()
        self._faults: dict[int, Exception] = {}
        self._speaker: int | None = None
        """Whose text the watchers have."""

    async def run(self) -> ModelReply:
        try:
            self._start_next()
            while self._running:
                tasks = [self._started[place] for place in self._running]
                await asyncio.wait(tasks, timeout=self._patience(), return_when="FIRST_COMPLETED")
                if (reply := self._take_finished()) is not None:
                    return reply
                if self._patience() == 0:
                    self._start_next("No model has answered in its share of the timeout.")
            raise self._outcome()
        finally:
            self._cancel(*self._running)
            # Each request reports its usage as it ends.
            await asyncio.gather(*self._started, return_exceptions=True)

    def _patience(self) -> float | None:
        """The seconds until the next fallback is due, if one ever is."""
        if self._deadline is None or not self._waiting:
            return None
        share = (self._deadline - self._heard_at) / (len(self._waiting) + 1)
        share = max(share, (self._deadline - self._began) * _SMALLEST_SHARE)
        return max(self._heard_at + share - self._now(), 0)

    def _start_next(self, cause: object = None) -> None:
        model, place = self._waiting.pop(0), len(self._started)
        if cause:
            logger.warning("%s Asking '%s'.", cause, model.name)
        self._heard_at = self._now()
        self._started.append(asyncio.create_task(self._ask(model, partial(self._heard, place))))
        self._asked.append(model)
        self._running.add(place)

    def _cancel(self, *places: int) -> None:
        for place in places:
            self._running.remove(place)
            self._started[place].cancel()

    def _heard(self, place: int, text: str) -> None:
        self._heard_at = self._now()
        if text and self._on_text and place in self._running:
            self._waiting[:0] = [self._asked[n] for n in sorted(self._running) if n > place]
            self._cancel(*self._running - {place})
            self._give_word_to(place)
            self._on_text(text)

    def _give_word_to(self, place: int) -> None:
        if self._on_text and self._speaker not in (None, place):
            self._on_text(Restart())
        self._speaker = place

    def _take_finished(self) -> ModelReply | None:
        while finished := [place for place in self._running if self._started[place].done()]:
            self._running.remove(place := min(finished))
            try:
                reply = self._started[place].result()
            except FAULTS as fault:
                self._on_fault(place, fault)
            else:
                self._give_word_to(place)
                return reply
        return None

    def _on_fault(self, place: int, fault: Exception) -> None:
        self._faults[place] = fault
        if isinstance(fault, ModelRefused):  # It is no outage, so no later model may answer.
            self._waiting.clear()
            self._cancel(*(later for later in self._running if later > place))
        elif place == self._speaker:  # It has just been working, so a retry asks it again.
            self._waiting.clear()
        elif self._waiting and place == len(self._started) - 1:
            self._start_next(fault)

    def _outcome(self) -> Exception:
        faults = [self._faults[place] for place in sorted(self._faults)]
        if refusal := next((each for each in faults if isinstance(each, ModelRefused)), None):
            return refusal
        # Prefer a retryable error: the run blocks only if every model failed permanently.
        mildest = min(faults, key=lambda fault: isinstance(fault, PermanentError))
        mildest.args = (" ".join(map(str, faults)),)
        return mildest
