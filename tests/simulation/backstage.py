"""Moves waitlists and runs in any order, and repeats or delays what passes between them."""

from contextlib import contextmanager
from functools import partial
from itertools import count

from temporalio.service import RPCError, RPCStatusCode

from perdure.testing.worker import LocalWorker
from perdure_protocol import jobs, wire
from perdure_protocol.outbox import TakePlace
from perdure_protocol.waitlists import Holding
from perdure_worker import holders
from perdure_workflows.machine.status import status_of
from perdure_workflows.waitlists import letters
from tests.simulation.children import Children, chore_program
from tests.simulation.events import Events
from tests.simulation.schedule import told

_UNFENCED = (jobs.RunErrands, jobs.LookAtChild, jobs.FindKey, jobs.FindTurn)


class Backstage:
    def __init__(self, rng, server, connection, world, services, story):
        self.rng, self.server, self.connection, self.story = rng, server, connection, story
        self.children = Children(server, world)
        self.events = Events(rng, connection, world, story)
        self.fleets = {"chore": [LocalWorker(server, [chore_program()], services)]}
        """The workers of the strategies whose runs it moves."""
        self.mishap_rate = rng.choice((0, 0.1, 0.3))
        self.reports, self.numbers = {}, count()
        self.echoes = []
        """Errands and offers that have been done, and that a frozen worker may do again."""
        self.haunted = set()
        """The runs for which a place was taken too late, or which could not give theirs up."""

    def runs(self):
        return [each for each in self.server.latest.values() if each.strategy in self.fleets]

    def moves(self):
        moves = [partial(self.report, activity) for activity in self.reports]
        for waitlist in self.server.waitlists():
            found = waitlist.moves(self.connection, self.server.latest)
            moves += (partial(self.attend, waitlist, move) for move in found)
        for execution in (each for each in self.runs() if each.open):
            moves += [partial(self.workflow_task, execution)] * bool(execution.arrived)
            moves += (
                partial(self.work, activity)
                for activity in execution.activities.values()
                if not (activity.dormant or activity in self.reports)
            )
        return moves

    def pass_time(self):
        """Goes to the next timer that moves a run. False if there is none."""
        waitlists = (each for each in self.server.waitlists() if each.waitlist.waiters)
        timers = [t for each in (*self.server.latest.values(), *waitlists) for t in each.timers]
        if timers:
            self.server.pass_time(min(timers))
        return bool(timers)

    async def attend(self, waitlist, move):
        await move()
        id, waiters = waitlist.workflow_id, waitlist.waitlist.waiters
        line = [f"{each.run}{'*' * bool(each.holds)}" for each in waiters.values()]
        self.story.append(f"a waitlist does its {getattr(move, 'func', move).__name__[1:]}: {line}")
        for ticket, waiter in waiters.items():
            if waiter.holds and self.rng.random() < self.mishap_rate:
                waiter = waiter.model_copy(deep=True)
                holding = Holding(format=letters.FORMAT, waitlist=id, ticket=ticket, waiter=waiter)
                self.echoes.append(partial(self._offer_late, holding))

    async def workflow_task(self, execution):
        run_id = execution.run_id
        self.story.append(f"task of {run_id}: {told(execution.arrived)}")
        self.server.work(execution, lambda event, said, run: self.events.saw(run_id, event, said))
        await self.after_task(execution)

    async def after_task(self, execution):
        run = execution.machine.run
        if run.closed:
            assert not (run.tickets or run.outbox), f"left behind: {run.tickets} {run.outbox}"
            if run.has_children:
                await self.children.at_close(await self.view(execution.run_id))

    async def work(self, activity):
        job, execution = activity.job, activity.execution
        worker = self.rng.choice(self.fleets[execution.strategy])
        mishap = self.rng.random() < self.mishap_rate / 2 and job.parked is None
        moment = self.rng.choice(("before", "during", "after", "after")) if mishap else None
        doing = f"job {job.number} of {execution.run_id}: {type(job.task).__name__}"
        crash = f", and crashes {moment}" if moment else ""
        self.story.append(f"a worker runs {doing} {job.place.node if job.place else ''}{crash}")
        if moment:
            await worker.serve(activity, moment)
            self.haunt(activity, worker)
        else:
            with self.unsteady(job):
                if (report := await worker.attempt(activity)) is not None:
                    self.reports[activity] = report
        self.children.newborn()
        if activity in self.reports and self.rng.random() < 0.6:
            await self.report(activity)

    async def report(self, activity):
        activity.execution.complete(activity, self.reports.pop(activity))

    @contextmanager
    def unsteady(self, job):
        """Temporal fails now and then, in the middle of a job that deals with other workflows."""

        async def fail():
            if self.rng.random() < self.mishap_rate / 3:
                raise RPCError("it is down", RPCStatusCode.UNAVAILABLE, b"")

        deals = isinstance(job.task, _UNFENCED) or getattr(job.task, "child", None)
        self.server.before_describing = fail if deals else None
        try:
            yield
        finally:
            self.server.before_describing = None

    # What comes late

    def haunt(self, activity, worker):
        """The worker of a lost job may only have been slow. These jobs pass no fence."""
        if isinstance(activity.job.task, _UNFENCED):
            self.echoes.append(partial(self._work_late, activity, worker))

    async def echo(self):
        if self.echoes:
            await self.echoes.pop(self.rng.randrange(len(self.echoes)))()

    async def _work_late(self, activity, worker):
        self.story.append(f"job {activity.job.number} of {activity.execution.run_id} runs late")
        self.note_late(activity)
        await worker.attempt(activity)

    def note_late(self, activity):
        if any(isinstance(each, TakePlace) for each in getattr(activity.job.task, "errands", ())):
            self.haunted.add(activity.execution.run_id)

    async def _offer_late(self, holding):
        self.story.append(f"an offer to {holding.waiter.run} comes again")
        await holders.offer(self.connection, holding)

    # What people do

    async def view(self, run_id):
        return await self.connection.reader(run_id).view()

    def command(self, execution, name, **body):
        if execution.open:
            execution.signal(
                name, [wire.encode({"id": f"word{next(self.numbers)}", **body}).payload]
            )

    def terminate(self, execution):
        if execution.open:
            self.story.append(f"{execution.run_id} is terminated")
            self.haunted.add(execution.run_id)
            execution.close("workflow_execution_terminated")

    def resume_children(self):
        """Returns whether any was blocked."""
        chores = (each for each in self.runs() if each.strategy == "chore" and each.open)
        blocked = [each for each in chores if status_of(each.machine.run)[0] == "blocked"]
        for execution in blocked:
            self.unblock(execution)
        return bool(blocked)

    def unblock(self, execution):
        """No `resume` brings back a child that was stopped, or undoes what it could not."""
        lost = any(each.child and each.blocked for each in execution.machine.run.all_progress())
        self.command(execution, "cancel" if lost else "resume")

    async def at_end(self, strategy):
        ghosts = (w for each in self.server.waitlists() for w in each.waitlist.waiters.values())
        await self.events.at_end(strategy, outlasting=any(each.away for each in ghosts))
        for execution in self.server.latest.values():
            assert not execution.open, f"promise 6: {execution.run_id} never ends"
        for execution in self.runs():
            view = await self.view(execution.run_id)
            folded = view.journal.history.fold.run
            assert folded == execution.machine.run, "promise 2: a history does not fold"
            if execution.strategy == "chore" and folded.has_children and not folded.takeover:
                await self.children.at_end(view)
        for waitlist in (each for each in self.server.waitlists() if each.open):
            # A waitlist looks at a run that holds nothing only once a week.
            waiters = waitlist.waitlist.waiters.values()
            left = [each for each in waiters if each.holds or each.run not in self.haunted]
            assert not left, f"left behind on a waitlist: {left}"
            read, _ = await letters.read(
                self.server.client, waitlist.workflow_id, self.server.now_ms
            )
            assert read.waiters == waitlist.waitlist.waiters, "a waitlist's history does not fold"
