"""Simulates a waitlist's workflow in memory, with its real rules and its real activities."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial

from temporalio.api.common.v1 import Payload

from perdure.testing.histories import Workflow
from perdure_protocol import stored_names, wire
from perdure_protocol.waitlists import Holding, Letter, Signal, Waitlist
from perdure_worker import holders
from perdure_workflows.runs.connection import Connection
from perdure_workflows.waitlists import letters, names, rules

Move = Callable[[], Awaitable[None]]


class WaitlistWorkflow(Workflow):
    def __init__(self, id: str, workflow_id: str, clock: Callable[[], int]) -> None:
        self.waitlist = Waitlist(format=letters.FORMAT)
        opening = wire.encode(self.waitlist.to_json()).payload
        super().__init__(id, workflow_id, stored_names.WAITLIST_TYPE, [opening], clock)
        self.strategy = names.strategy_of(workflow_id)
        self.arrived: list[Signal] = []
        self.offered: set[tuple[str, int]] = set()
        self._woken = False

    def signal(self, name: str, arguments: Sequence[Payload]) -> None:
        super().signal(name, arguments)
        self.arrived += Letter.model_validate(wire.decode(arguments[0])).signals

    def fire_timers(self) -> None:
        if self.timers and min(self.timers) <= self._clock():
            self.timers, self._woken = [], True

    def moves(self, connection: Connection, runs: Mapping[str, Workflow]) -> Iterator[Move]:
        """What a worker could do for it now."""
        if self.arrived or self._woken:
            yield self._work
            return
        for ticket, waiter in self.waitlist.waiters.items() if self.open else ():
            if waiter.holds is None:
                continue
            holding = Holding(
                format=letters.FORMAT, waitlist=self.workflow_id, ticket=ticket, waiter=waiter
            )
            if (ticket, waiter.offer) not in self.offered:
                yield partial(self._offer, connection, holding)
            elif waiter.run not in runs or not runs[waiter.run].open:
                yield partial(self._watch, connection, holding)

    async def _work(self) -> None:
        signals, self.arrived, self._woken, now_ms = self.arrived, [], False, self._clock()
        if self.open:
            self._write_task()
            rules.advance(self.waitlist, signals, now_ms)
            self.timers = [due] if (due := rules.alarm(self.waitlist, now_ms)) else []
            if rules.is_idle(self.waitlist, now_ms):
                self.close("workflow_execution_completed")

    async def _offer(self, connection: Connection, holding: Holding) -> None:
        self.offered.add((holding.ticket, holding.waiter.offer))
        await holders.offer(connection, holding)

    async def _watch(self, connection: Connection, holding: Holding) -> None:
        await holders.answer_if_closed(connection, holding)
