"""The Temporal workflow around a waitlist's rules. It lives while it has anything to remember.

Its state follows from its signals and the time alone. For each ticket that holds something, one
activity makes the offer, and another watches for a run that Temporal closes before it can answer.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

from perdure_protocol import formats, limits, stored_names, wire
from perdure_protocol.waitlists import Holding, Letter, Waitlist
from perdure_workflows.waitlists import rules

OFFER, WATCH = "perdure.offer", "perdure.watch"

_ATTEMPT = timedelta(seconds=10)
_UNTIL_DONE = RetryPolicy(backoff_coefficient=1.3, maximum_interval=timedelta(seconds=30))
_ONCE = RetryPolicy(maximum_attempts=1)
_ANSWER_SECONDS = 2.0  # Most runs have answered by then, and need no watching.
_UNWANTED_LOOKS_EVERY = timedelta(days=7)
_HISTORY_EVENTS = 2_000


@workflow.defn(name=stored_names.WAITLIST_TYPE, sandboxed=False)
class WaitlistWorkflow:
    def __init__(self) -> None:
        self.arrived: list[RawValue] = []
        self.attending: dict[tuple[str, int, str | None], asyncio.Task[None]] = {}
        self.waitlist = Waitlist(format=formats.FORMAT)

    @workflow.signal(name=stored_names.WAITLIST_SIGNAL)
    def letter(self, letter: RawValue) -> None:
        self.arrived.append(letter)

    @workflow.run
    async def run(self, opening: RawValue) -> None:
        self.waitlist = formats.read(Waitlist, wire.decode(opening.payload), "The waitlist")
        count = 0
        while True:
            letters, self.arrived = [read(each) for each in self.arrived], []
            now_ms, count = workflow.time_ns() // 1_000_000, count + len(letters)
            rules.advance(self.waitlist, [s for each in letters for s in each.signals], now_ms)
            if rules.is_idle(self.waitlist, now_ms):
                return
            length = workflow.info().get_current_history_length()
            if count >= limits.WAITLIST_SIGNALS or length > _HISTORY_EVENTS:
                workflow.continue_as_new(wire.encode(self.waitlist.to_json()))
            self.attend_to_holders()
            due_ms = rules.alarm(self.waitlist, now_ms)
            timeout = None if due_ms is None else max(1, due_ms - now_ms) / 1000
            # A cancel would let two runs hold one turn, so it is ignored.
            with suppress(TimeoutError, asyncio.CancelledError):
                await workflow.wait_condition(lambda: bool(self.arrived), timeout=timeout)

    def attend_to_holders(self) -> None:
        """The first in line is attended to as well, or a terminated run could stay for ever."""
        waiters = self.waitlist.waiters
        first = next(iter(waiters), None)
        due = [
            (t, each.offer, each.holds) for t, each in waiters.items() if each.holds or t == first
        ]
        for old in [each for each in self.attending if each not in due]:
            self.attending.pop(old).cancel()
        for new in (each for each in due if each not in self.attending):
            ticket, _, holds = new
            id, format = workflow.info().workflow_id, self.waitlist.format
            holding = Holding(format=format, waitlist=id, ticket=ticket, waiter=waiters[ticket])
            attend = self.attend if holds else self.look_in_on
            self.attending[new] = asyncio.create_task(attend(wire.encode(holding.to_json())))

    async def look_in_on(self, holding: RawValue) -> None:
        while True:
            await workflow.sleep(_UNWANTED_LOOKS_EVERY)
            await _activity(WATCH, holding, _ONCE)

    async def attend(self, holding: RawValue) -> None:
        """Temporal retries an activity without writing history, which makes a cheap watch."""
        await _activity(OFFER, holding, _UNTIL_DONE)
        while not await self.is_wanted_within(_UNWANTED_LOOKS_EVERY):
            await _activity(WATCH, holding, _ONCE)
        await asyncio.sleep(_ANSWER_SECONDS)
        await _activity(WATCH, holding, _UNTIL_DONE)

    async def is_wanted_within(self, timeout: timedelta) -> bool:
        def wanted() -> bool:
            return not self.waitlist.exclusive or len(self.waitlist.waiters) > 1

        with suppress(TimeoutError):
            if not wanted():
                await workflow.wait_condition(wanted, timeout=timeout)
        return wanted()


def read(letter: RawValue) -> Letter:
    return formats.read(Letter, wire.decode(letter.payload), "A signal to the waitlist")


async def _activity(name: str, holding: RawValue, retries: RetryPolicy) -> None:
    try:
        await workflow.execute_activity(
            name, holding, start_to_close_timeout=_ATTEMPT, retry_policy=retries
        )
    except ActivityError as error:
        if isinstance(error.cause, CancelledError):
            raise asyncio.CancelledError from None
