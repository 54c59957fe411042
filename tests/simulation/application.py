"""A schedule whose graph also has keys, children, queues and others' activities."""

from contextlib import nullcontext
from types import SimpleNamespace

from temporalio.exceptions import ApplicationError

from perdure import Fail
from perdure.testing.activities import serve_call
from perdure_protocol.events import JobEnded
from perdure_protocol.jobs import Call, CallEffect, RollbackOrder
from perdure_protocol.position import active_visits
from perdure_protocol.run import Rollback
from perdure_workflows.machine.status import status_of
from perdure_workflows.runs.rollback import start_reopened
from perdure_workflows.waitlists import registration
from tests.simulation.backstage import Backstage
from tests.simulation.events import FOR_LONG
from tests.simulation.schedule import CALM_MOVES, TROUBLES, Schedule
from tests.simulation.workers import Worker


class ApplicationSchedule(Schedule):
    troubles = TROUBLES | {"publish": 5, "publish_again": 1, "echo": 3, "stop_a_child": 0.5}
    calm_moves = 4 * CALM_MOVES

    def __init__(self, seed):
        super().__init__(seed)
        self.backstage = Backstage(
            self.rng, self.server, self.connection, self.world, self.services, self.story
        )
        self.events, self.children = self.backstage.events, self.backstage.children
        self.keyed = [part for part in self.shape.parts.values() if part.keyed]

    def workers_of(self, programs):
        return [_Worker(self, program) for program in programs]

    async def run(self):
        manifests = [program.manifest for program in self.shape.programs]
        await registration.register(self.server.client, manifests, salt="salt")
        await super().run()
        await self.backstage.at_end("simulated")
        await self.children.at_end(await self.view())

    async def calm(self):
        self.backstage.mishap_rate = 0
        await super().calm()

    async def progress(self, *, clock=True):
        backstage = self.backstage
        if backstage.echoes and self.rng.random() < 0.03:
            await backstage.echo()
        moves = backstage.moves()
        if not (moves and self.rng.random() < 0.5) and await super().progress(clock=False):
            return True
        if moves:
            await self.rng.choice(moves)()
        return bool(moves) or backstage.resume_children() or (clock and backstage.pass_time())

    async def workflow_task(self):
        execution = self.execution
        await super().workflow_task()
        await self.backstage.after_task(execution)

    def saw(self, event, outputs, run):
        super().saw(event, outputs, run)
        if not self.judge.in_shell:
            self.events.saw(self.id, event, outputs)

    async def help(self):
        view = await self.view()
        if status_of(view.run)[0] == "waiting":
            for part, key in await self._listeners(view):
                await self.events.none_withheld("simulated", key, part.takes)
        for visit in (loc.visit for loc in active_visits(view.run.root)):
            if visit.blocked and visit.awaited and not (view.run.ending or view.run.stall):
                return await self._mend_child(visit)
        if await self._publish_what_it_waits_for(view):
            return self.judge.at_rest(view)
        return await super().help()

    async def oblige(self):
        if not await self._publish_what_it_waits_for(await self.view()):
            await super().oblige()

    async def _listeners(self, view):
        version, found = view.run.graph.version, []
        for loc in active_visits(view.run.root):
            if (part := self.shape.part(loc.visit.node)) and part.keyed:
                where = (await view.timeline.value(loc.state))["where"]
                found.append((part, part.key(where, version)))
        return found

    async def _publish_what_it_waits_for(self, view):
        waits = view.run.manifest and status_of(view.run)[0] == "waiting"
        if not (waits and self.rng.random() < 0.8 and (found := await self._listeners(view))):
            return False
        part, key = self.rng.choice(found)
        await self.events.publish(self.shape.programs[0], self.rng.choice(part.takes), key)
        return True

    async def _mend_child(self, visit):
        """The run is blocked at a child, which may have failed for good."""
        view = await self.backstage.view(visit.child.id)
        if view.status().status == "completed" or not view.journal.history.closed:
            return await self.resume()
        if view.run.closed and view.run.root and visit.child.id not in self.children.meddled:
            self.children.meddled.add(visit.child.id)
            nodes = [
                effect.node
                for effect in await view.timeline.ledger()
                if effect.status != "not_done"
            ]
            order = RollbackOrder(to=0, repeat=nodes)
            self.story.append(f"{visit.child.id} is rolled back")
            await start_reopened(
                self.server.client, view, Rollback(command="mend", order=order, reopens=True)
            )
            return await self.resume()
        return await self.cancel()

    # Troubles

    async def publish(self):
        for part in self.rng.choices(self.keyed, k=self.rng.randint(1, 3)) if self.keyed else ():
            key = part.key(self.rng.choice(("", "/")), self.rng.choice((1, 2)))
            kind, keep = self.rng.choice(part.takes), self.rng.choice((10, 200, FOR_LONG))
            await self.events.publish(self.shape.programs[0], kind, key, keep=keep)

    async def publish_again(self):
        await self.events.publish_again(self.shape.programs[0])

    async def echo(self):
        """A job is given up on, and its worker will do it much later."""
        if ready := [each for each in self.ready() if each.job.parked is None]:
            self.tell("a slow worker holds", activity := self.rng.choice(ready))
            activity.execution.time_out(activity)
            self.backstage.haunt(activity, self.rng.choice(self.fleet))

    async def stop_a_child(self):
        if children := [each for each in self.backstage.runs() if each.open]:
            if self.rng.random() < 0.5:
                self.backstage.terminate(self.rng.choice(children))
            else:
                self.backstage.command(self.rng.choice(children), "cancel")

    async def emigrate(self):
        """A copy that has a result which its source never saw shares that event, as a fork does."""
        unseen = any(isinstance(event, JobEnded) for event in self.execution.arrived)
        if not (unseen and self.events.is_delivering(self.id)):
            await super().emigrate()
            self.backstage.haunted |= {"run"} if self.id != "run" else set()


class _Worker(Worker):
    """It also stands in for the workers of others' activities, which have no fence."""

    def __init__(self, schedule, program):
        super().__init__(schedule.server, program, schedule.services, schedule.world)
        self.schedule = schedule

    async def attempt(self, activity, fenced=None):
        backstage = self.schedule.backstage
        if isinstance(call := activity.job.task, Call):
            if activity.wanted:
                crash = "during" if fenced else "after" if self.world.unlucky() else None
                await serve_call(activity, call, lambda *given: self._call(call, *given), crash)
            return None
        if not activity.wanted:
            backstage.note_late(activity)
        try:
            with nullcontext() if fenced else backstage.unsteady(activity.job):
                return await super().attempt(activity, fenced)
        finally:
            self.world.acts += backstage.children.newborn(late=not activity.wanted)

    def _call(self, call, state, key):
        part, ctx = self.schedule.shape.parts[call.activity.name], SimpleNamespace(key=key)
        try:
            if isinstance(call, CallEffect):
                self.world.act(part, SimpleNamespace(**state), ctx)
            else:
                self.world.compute(part, ctx)
        except Fail as error:
            raise ApplicationError("hopeless", type="NotDone", non_retryable=True) from error
        finally:
            self.world.tripwire.disarm()
        return key
