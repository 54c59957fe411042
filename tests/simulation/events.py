"""Publishes a simulation's events, and judges them by what receive nodes were given."""

from collections import Counter
from dataclasses import dataclass
from itertools import count

from pydantic import BaseModel

from perdure_protocol.events import JobEnded
from perdure_protocol.jobs import Deliver
from perdure_protocol.results import Ended, Stepped
from perdure_protocol.run import Entry
from perdure_workflows.machine.outputs import Schedule
from perdure_workflows.runs import publishing
from tests.simulation.graphs import MESSAGES

FOR_LONG = 30 * 86_400


@dataclass
class Sent:
    token: str
    key: str
    message: BaseModel
    until_ms: int


class Events:
    def __init__(self, rng, connection, world, story):
        self.rng, self.connection, self.world, self.story = rng, connection, world, story
        self.sent, self.numbers = {}, count()
        self.delivering = {}
        """The token that each delivery in flight has, by its run's id and its job's number."""
        self.taken = Counter()

    async def publish(self, program, kind, key, *, keep=FOR_LONG):
        token = f"event{next(self.numbers)}"
        message = MESSAGES[kind](**dict.fromkeys(MESSAGES[kind].model_fields, token))
        self.sent[token] = sent = Sent(token, key, message, self.connection.clock() + keep * 1000)
        self.story.append(f"published: {kind} {token} for {key}, kept for {keep} s")
        assert not (await self._publish(program, sent, keep)).duplicate

    async def publish_again(self, program):
        if kept := [each for each in self.sent.values() if self._is_kept(each)]:
            sent = self.rng.choice(kept)
            receipt = await self._publish(program, sent, FOR_LONG)
            assert receipt.duplicate, f"an event counts as new a second time: {sent}"

    async def _publish(self, program, sent, keep):
        options = {"key": sent.key, "id": sent.token, "keep": keep, "by": None, "subject": None}
        return await publishing.publish(self.connection, program, sent.message, **options)

    def _is_kept(self, sent):
        return sent.until_ms > self.connection.clock()

    def saw(self, run_id, event, outputs):
        """An event is taken when the result of a job that was given it is recorded."""
        if isinstance(event, JobEnded) and self.delivering.pop((run_id, event.job), None):
            recorded = any(isinstance(each, Entry) for each in outputs)
            if recorded and isinstance(event.report.result, Stepped | Ended):
                self.taken[token := event.report.event.id] += 1
                assert self.taken[token] == 1, f"an event is taken twice: {self.sent[token]}"
        for job in (each.job for each in outputs if isinstance(each, Schedule)):
            self.delivering[run_id, job.number] = isinstance(job.task, Deliver) and job.task.event

    def is_delivering(self, run_id):
        return any(token for (id, _), token in self.delivering.items() if id == run_id)

    async def none_withheld(self, strategy, key, kinds, *, excused=()):
        """A node at rest waits for these. The runs in `excused` may sit on what they hold."""
        listed = await self._listed(strategy)
        for sent in self.sent.values():
            fits = sent.key == key and type(sent.message).__name__ in kinds
            if fits and self._is_kept(sent) and not self.taken[sent.token]:
                holder = sent.token in listed and listed[sent.token].run
                assert holder in excused, f"an event is withheld from a run that waits: {sent}"

    async def at_end(self, strategy, *, outlasting):
        """`outlasting`: a run that was terminated while paused still keeps events from expiring."""
        listed = await self._listed(strategy) if self.sent else {}
        for token, sent in self.sent.items():
            status = listed[token].status if token in listed else None
            due = None if self.taken[token] else "kept" if self._is_kept(sent) else "expired"
            status = due if outlasting and (status, due) == ("kept", "expired") else status
            assert status == due, f"an event is {status or 'gone'}, not {due or 'gone'}: {sent}"
        for token, key in self.world.asked:
            assert token not in self.sent or self.sent[token].key == key, f"{token} went to {key}"

    async def _listed(self, strategy):
        return {each.id: each async for each in publishing.untaken(self.connection, strategy, None)}
