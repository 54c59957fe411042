"""The Temporal workflow around a waitlist's rules. It lives while it has anything to remember.

Its state follows from its signals and the time alone. For each ticket that holds something, one
activity makes the offer, and another watches for a run that Temporal closes before it can answer.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError

from perdure_protocol import formats, limits, stored_names, wire
from perdure_protocol.waitlists import Holding, Letter, Waitlist
from perdure_workflows.waitlists import rules

OFFER, WATCH = "perdure.offer", "perdure.watch"

_ATTEMPT = timedelta(seconds=10)
_UNTIL_DONE = RetryPolicy(backoff_coefficient=1.3, maximum_interval=timedelta(seconds=30))
_ONCE = RetryPolicy(maximum_attempts=1)
_ANSWER_SECONDS = 2.0  # Most runs have answered by then, and need no watching.
_RENEWED_EVERY_MS = 7 * 86_400_000  # So that it stops needing an encryption key that was rotated.


@workflow.defn(name=stored_names.WAITLIST_TYPE, sandboxed=False)
class WaitlistWorkflow:
    def __init__(self) -> None:
        self.arrived: list[RawValue] = []
        self.attending: dict[tuple[str, int], asyncio.Task[None]] = {}
        self.waitlist = Waitlist(format=formats.FORMAT)

    @workflow.signal(name=stored_names.WAITLIST_SIGNAL)
    def letter(self, letter: RawValue) -> None:
        self.arrived.append(letter)

    @workflow.run
    async def run(self, opening: RawValue) -> None:
        self.waitlist = formats.read(Waitlist, wire.decode(opening.payload), "The waitlist")
        count, renewal_ms = 0, _now_ms() + _RENEWED_EVERY_MS
        if workflow.info().continued_run_id and self.waitlist.waiters:
            # Otherwise a run that was terminated, and is offered nothing, would stay for ever.
            look = _start(WATCH, self.holding(next(iter(self.waitlist.waiters))), _ONCE)
            look.add_done_callback(lambda done: done.cancelled() or done.exception())
        while True:
            letters, self.arrived = [read(each) for each in self.arrived], []
            now_ms, count = _now_ms(), count + len(letters)
            rules.advance(self.waitlist, [s for each in letters for s in each.signals], now_ms)
            if rules.is_idle(self.waitlist, now_ms):
                return
            if count >= limits.WAITLIST_SIGNALS or now_ms >= renewal_ms:
                workflow.continue_as_new(wire.encode(self.waitlist.to_json()))
            self.attend_to_holders()
            due_ms = min(rules.alarm(self.waitlist, now_ms) or renewal_ms, renewal_ms)
            # A cancel would let two runs hold one turn, so it is ignored.
            with suppress(TimeoutError, asyncio.CancelledError):
                timeout = max(1, due_ms - now_ms) / 1000
                await workflow.wait_condition(lambda: bool(self.arrived), timeout=timeout)

    def holding(self, ticket: str) -> RawValue:
        id, waiter = workflow.info().workflow_id, self.waitlist.waiters[ticket]
        holding = Holding(format=self.waitlist.format, waitlist=id, ticket=ticket, waiter=waiter)
        return wire.encode(holding.to_json())

    def attend_to_holders(self) -> None:
        waiters = self.waitlist.waiters.items()
        offers = [(ticket, waiter.offer) for ticket, waiter in waiters if waiter.holds]
        for old in [each for each in self.attending if each not in offers]:
            self.attending.pop(old).cancel()
        for new in [each for each in offers if each not in self.attending]:
            self.attending[new] = asyncio.create_task(self.attend(self.holding(new[0])))

    async def attend(self, holding: RawValue) -> None:
        """Temporal retries an activity without writing history, which makes a cheap watch."""
        with suppress(ActivityError):  # It was canceled, since its ticket has gone.
            await _start(OFFER, holding, _UNTIL_DONE)
            await workflow.wait_condition(self.is_in_demand)
            await asyncio.sleep(_ANSWER_SECONDS)
            await _start(WATCH, holding, _UNTIL_DONE)

    def is_in_demand(self) -> bool:
        """The holder of a turn for which nobody waits needs no watching."""
        return not self.waitlist.exclusive or len(self.waitlist.waiters) > 1


def read(letter: RawValue) -> Letter:
    return formats.read(Letter, wire.decode(letter.payload), "A signal to the waitlist")


def _start(name: str, holding: RawValue, retries: RetryPolicy) -> workflow.ActivityHandle[None]:
    return workflow.start_activity(
        name, holding, start_to_close_timeout=_ATTEMPT, retry_policy=retries
    )


def _now_ms() -> int:
    return workflow.time_ns() // 1_000_000
