"""One schedule: a storm of faults and commands, then a calm in which the run must come to an end.

The machine, the executor, the migrations and the client's fold are real. The server is the testing
kit's, and every choice that a real one leaves to chance is drawn from the seed.
"""

import json
import random

from perdure.testing.server import Server
from perdure_activities.attempt import Services, Superseded
from perdure_protocol import wire
from perdure_protocol.events import Opening, ReportedLate, Signaled
from perdure_protocol.formats import FORMAT
from perdure_protocol.jobs import RollbackOrder, RunEffect
from perdure_protocol.manifest import leaf
from perdure_protocol.run import Rollback
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.status import status_of
from perdure_workflows.runs import export, sending
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.fork_and_import import import_checkpoint
from perdure_workflows.runs.reading import RunView
from perdure_workflows.runs.rollback import start_reopened
from tests.simulation import graphs, outages
from tests.simulation.people import People
from tests.simulation.promises import Judge
from tests.simulation.workers import Worker
from tests.simulation.world import World

SCHEDULES_PER_SHAPE = 10
APPLICATION = graphs.APPLICATION * SCHEDULES_PER_SHAPE
ROLLBACKS = 4  # Each folds the whole past again, which is most of what a schedule costs.
CALM_MOVES = 1500
BALLAST = "ballast " * 400
TROUBLES = {
    "crash": 6,
    "freeze": 2,
    "thaw": 2,
    "linger": 2,
    "emigrate": 0.5,
    "tarry": 3,
    "decide": 6,
    "send": 3,
    "resolve": 4,
    "resend": 2,
    "pause": 1,
    "resume": 2,
    "cancel": 1,
    "roll_back": 2,
    "deploy": 2,
    "migrate": 0.5,
    "tighten": 1,
    "restore": 0.5,
}


class Schedule:
    troubles = TROUBLES
    calm_moves = CALM_MOVES

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.shape = graphs.shape(seed // SCHEDULES_PER_SHAPE)
        self.world = World(rng)
        self.people = People(rng, self.world, self.shape)
        self.server = Server(str(seed), 1_800_000_000_000, superseded)
        self.upgrade_after = random.Random(f"format {seed}").randrange(20)
        """A third of the runs begin in format 1. Workers raise them after this many tasks."""
        self.server.writes = FORMAT if seed % 3 or seed >= APPLICATION else 1
        self.tasks = 0
        self.connection = Connection(self.server.client, None, None, lambda: self.server.now_ms)
        self.services = Services(segment_events=rng.choice((500, 500, 8, 20)))
        self.workers = self.workers_of(self.shape.programs)
        self.fleet, self.deployed = self.workers[:1], False
        self.follow("run")
        self.judge = Judge(self.shape, self.world, self.people, self.server, BALLAST[:2000])
        self.outages = outages.Outages(self)
        self.rollbacks, self.mishap_rate = ROLLBACKS, 0.7
        self.reports = {}
        """Of jobs that have run, and whose answer has not reached the server."""
        self.frozen, self.mail, self.delivered, self.story = [], [], [], []

    def workers_of(self, programs):
        return [Worker(self.server, each, self.services, self.world) for each in programs]

    def follow(self, run_id):
        self.id = run_id
        self.reader = self.connection.reader(run_id)

    @property
    def execution(self):
        return self.server.latest[self.id]

    async def run(self):
        rng = self.rng
        graphs.WORLD.set(self.world)
        # Chance alone seldom brings a trouble to an undo or an open request, so some storms aim.
        aim = rng.choice((None, None, None, self.aim_at_undos, self.aim_at_requests))
        large = rng.random() < (0.6 if aim == self.aim_at_undos else 0.25)
        given = graphs.Old(ballast=BALLAST if large else "").model_dump()
        opening = Opening(
            format=self.server.writes, versions=self.shape.programs[0].manifest.versions
        )
        await sending.start(self.server.client, "simulated", self.id, given, opening)
        # Each storm has only some of the troubles, or the common ones would hide the rare.
        kinds = self.troubles | (outages.TROUBLES if self.server.writes > 1 else {})
        troubles = {name: w * rng.choice((1, 3)) for name, w in kinds.items() if rng.random() < 0.6}
        self.world.fault_rate = rng.choice((0.1, 0.3) if aim else (0, 0.1, 0.3))
        for _ in range(rng.choice((25, 50, 100))):
            run = self.execution.machine.run
            reopens = self.rollbacks and "roll_back" in troubles
            delicate = run.undos or run.rollback or run.ending or run.outdated
            if aim and rng.random() < 0.25:
                await aim()
            elif troubles and rng.random() < (0.5 if delicate else 0.25) / (3 if aim else 1):
                [trouble] = rng.choices(list(troubles), troubles.values())
                await getattr(self.outages if trouble in outages.TROUBLES else self, trouble)()
            elif not (await self.progress() or self.execution.open or reopens):
                break
        await self.calm()
        await self.judge.end(await self.view())

    async def aim_at_undos(self):
        run, parts = self.execution.machine.run, self.shape.parts
        if run.undos and run.undos[0].blocked:
            await self.rng.choice((self.resume, self.resolve, self.cancel))()
        elif not run.undos and any(parts[a.part].undo and not a.undone for a in self.world.acts):
            await self.rng.choice((self.roll_back, self.cancel))()
        elif not run.undos:
            await self.oblige()

    async def aim_at_requests(self):
        if open_requests(self.execution.machine.run):
            await self.rng.choice((self.decide, self.decide, self.tighten))()
        else:
            await self.oblige()

    async def oblige(self):
        """Gives a waiting run what it waits for, so that the storm gets further."""
        if status_of(self.execution.machine.run)[0] == "waiting":
            view = await self.view()
            self.post(self.people.decide(view, kindly=True) or self.people.send(view))

    async def calm(self):
        self.world.fault_rate = self.mishap_rate = self.outages.rate = 0
        self.serve(self.workers[self.deployed])
        while self.frozen:
            await self.thaw()
        for _ in range(self.calm_moves):
            if await self.progress():
                continue
            if self.outages.late and (not self.execution.open or self.rng.random() < 0.5):
                await self.outages.report_late()
            elif self.execution.open:
                await self.help()
            else:
                return
        raise AssertionError(f"promise 6: it never ends: {status_of(self.execution.machine.run)}")

    async def help(self):
        """Does what the status of a run that has come to rest asks for."""
        view = await self.view()
        status, people = view.status(), self.people
        self.judge.at_rest(view)
        self.story.append(f"at rest: {status.status}: {status.reason}")
        if view.run.stall and self.world.missing:
            return await self.restore()
        if status.status == "waiting":
            command = people.decide(view, kindly=True) or people.send(view)
        elif "perdure resolve" in (status.reason or ""):
            command = await people.resolve(view)
        elif status.status == "paused" or "perdure resume" in status.reason:
            command = people.write("resume")
        else:
            command = None
        assert command, f"promise 6: nothing mends this: {status.reason}"
        return self.post(command)

    async def view(self):
        """The run as the client folds it, without the commands that no worker has seen."""
        view = await self.reader.view()
        seen = RunView(view.journal, view.at_ms)
        seen.fold = view.journal.history.fold
        seen.timeline = view.journal.timeline
        return seen

    # What servers and workers do

    def ready(self):
        activities = self.execution.activities.values()
        return [each for each in activities if not each.dormant and each not in self.reports]

    async def progress(self, *, clock=True):
        """Makes one of the moves that can be made. False if there is none."""
        execution, ready = self.execution, self.ready()
        moves = [self.workflow_task] * (execution.open and bool(execution.arrived))
        moves += [self.work] * bool(ready) + [self.report] * bool(self.reports)
        moves += [self.deliver] * bool(self.mail)
        if self.outages.late and self.rng.random() < 0.2:
            moves.append(self.outages.report_late)
        if moves:
            await self.rng.choice(moves)()
        elif clock and execution.timers:
            self.server.pass_time(min(execution.timers))
        return bool(moves or (execution.arrived and execution.open))

    async def workflow_task(self):
        execution = self.execution
        self.story.append(f"task at {self.server.now_ms % 10**8}: {told(execution.arrived)}")
        if self.tasks == self.upgrade_after:
            self.server.writes = FORMAT
        self.tasks += 1
        self.server.work(execution, self.saw)
        self.judge.after_task(execution.machine.run)

    def saw(self, event, outputs, run):
        self.judge.saw(event, outputs, run)

    async def work(self):
        activity, worker = self.rng.choice(self.ready()), self.rng.choice(self.fleet)
        self.tell(f"v{worker.programs[0].manifest.version} runs", activity)
        place = activity.job.place
        in_row = place is not None and leaf(place.node).startswith(graphs.ROW)
        if in_row and self.rng.random() < self.mishap_rate:
            return await self.break_row(activity, worker)
        if activity.acts and self.outages.rate and self.rng.random() < self.outages.rate:
            return await self.outages.cut_off(activity, worker)
        report = await worker.attempt(activity)
        self.judge.after_attempt(activity, report)
        if report is not None:
            self.reports[activity] = report
            if self.rng.random() < 0.5:
                await self.report(activity)
        return None

    async def report(self, activity=None):
        activity = activity or self.rng.choice(list(self.reports))
        activity.execution.complete(activity, self.reports.pop(activity))

    async def deliver(self):
        name, body = command = self.mail.pop(self.rng.randrange(len(self.mail)))
        if self.execution.open:
            self.execution.signal(name, [wire.encode(body).payload])
            self.delivered.append(command)

    def tell(self, what, activity):
        job = activity.job
        place = job.place and (job.place.path or job.place.node)
        self.story.append(f"{what} job {job.number}: {type(job.task).__name__} {place or ''}")

    # Troubles

    async def crash(self):
        if running := list(self.reports):
            activity = self.rng.choice(running)
            del self.reports[activity]
            activity.execution.time_out(activity)
            self.tell("a crash loses the answer to", activity)
        elif ready := self.ready():
            activity, moment = (
                self.rng.choice(ready),
                self.rng.choice(("before", "during", "after")),
            )
            self.tell(f"a crash comes {moment}", activity)
            await self.rng.choice(self.fleet).serve(activity, moment)
            self.judge.after_attempt(activity, None)

    async def freeze(self):
        """A worker takes a job and stops. The server gives up on it, and it does not know."""
        if ready := [each for each in self.ready() if each.job.parked is None]:
            self.frozen.append(activity := self.rng.choice(ready))
            self.tell("a frozen worker holds", activity)
            activity.execution.time_out(activity)

    async def thaw(self):
        if self.frozen:
            activity = self.frozen.pop(self.rng.randrange(len(self.frozen)))
            self.tell("a worker wakes to", activity)
            await self.rng.choice(self.fleet).attempt(activity)
            self.judge.after_attempt(activity, None, stale=True)

    async def linger(self):
        """A worker stops between its fence and its call, and wakes before `settle` is over."""
        if effects := [each for each in self.ready() if isinstance(each.job.task, RunEffect)]:
            activity, worker = self.rng.choice(effects), self.rng.choice(self.fleet)
            report = await worker.attempt(activity, lambda: self.stand_still(activity))
            if report is not None and activity.wanted:
                activity.execution.complete(activity, report)
            elif report is not None:
                self.outages.keep(activity, report)
            self.judge.after_attempt(activity, None, stale=True)

    async def stand_still(self, activity):
        """The server gives up on a worker in the middle of a job, and the run goes on a little."""
        activity.execution.time_out(activity)
        for _ in range(self.rng.randint(1, 8)):
            await self.progress(clock=False)
        self.tell("a worker wakes in the middle of", activity)

    async def break_row(self, activity, worker):
        """A worker dies or stops in one of a row's nodes. If the row ends first, it dies then."""

        async def die():
            raise Superseded

        async def stop():
            self.judge.after_attempt(activity, None)
            await self.stand_still(activity)

        world, nth = self.world, self.rng.randint(2, 7)
        mishap = self.rng.choice((die, die, stop))
        self.tell(f"its worker is to {mishap.__name__} in node {nth} of", activity)
        world.mishaps = {len(world.local_calls) + nth: mishap}
        await worker.attempt(activity)
        world.mishaps = {}
        self.judge.after_attempt(activity, None, stale=not activity.wanted)
        if activity.wanted:
            activity.execution.time_out(activity)
            worker.restart()
        if self.rng.random() < 0.4:  # The run now stands inside the row, where it seldom does.
            await self.rng.choice((self.deploy, self.deploy, self.roll_back))()

    async def emigrate(self):
        """The run is exported, its server is lost, and it is imported under another id."""
        execution = self.execution
        unjudged = any(isinstance(event, Signaled | ReportedLate) for event in execution.arrived)
        unjudged |= self.judge.in_shell
        if execution.open and execution.machine.run.root and self.id == "run" and not unjudged:
            view = await self.reader.view()
            document, history = await export.export(view, None, None), view.journal.history
            ahead = history.fold.then(history.waiting(view.at_ms, results=True))
            self.judge.exported(ahead.log[len(history.fold.log) :])
            if execution.machine.run.rollback:  # An export applies a plan that no task has seen.
                self.judge.rows.saved = []
            self.execution.close("workflow_execution_terminated")
            self.story.append("exported and imported")
            self.mail, self.delivered = [], []
            self.follow("copy")
            await import_checkpoint(self.connection, json.loads(json.dumps(document)), self.id)

    async def tarry(self):
        self.server.pass_time(self.server.now_ms + self.rng.choice((1, 20, 150, 700)) * 1000)

    async def deploy(self):
        """A rolling deploy begins or ends, or is taken back."""
        old, new = self.workers
        self.serve(*self.rng.choice(([old, new], [old, new], [new], [new], [old])))

    def serve(self, *fleet):
        self.fleet, self.deployed = fleet, self.deployed or self.workers[1] in fleet
        self.story.append(f"versions {[self.workers.index(each) + 1 for each in fleet]} serve")
        for activity in self.execution.activities.values():
            activity.dormant = False

    async def tighten(self):
        """Every worker is replaced by one of the same version, with stricter approvals."""
        if self.judge.lenient is None and self.execution.machine.run.format > 1:
            self.judge.lenient = set(self.people.sent)
            places = [self.workers.index(each) for each in self.fleet]
            self.workers = self.workers_of(self.shape.strict_programs)
            self.story.append("the approvals become stricter")
            self.serve(*(self.workers[place] for place in places))

    async def restore(self):
        """The states that had gone missing are back."""
        self.world.missing.clear()
        self.serve(*self.fleet)

    async def migrate(self):
        if self.workers[1] in self.fleet:
            fingerprint = self.shape.programs[1].manifest.fingerprint
            self.post(self.people.write("migrate", version=2, fingerprint=fingerprint))

    def post(self, command):
        if command is not None:
            self.mail.append(command)

    async def decide(self):
        view = await self.view()
        for _ in range(self.rng.choice((1, 1, 2, 3))):
            self.post(self.people.decide(view))

    async def send(self):
        for _ in range(self.rng.choice((1, 2, 3))):
            self.post(self.people.send())

    async def resolve(self):
        self.post(await self.people.resolve(await self.view()))

    async def resend(self):
        self.post(self.rng.choice(self.delivered) if self.delivered else None)

    async def pause(self):
        self.post(self.people.write("pause"))

    async def resume(self):
        self.post(self.people.write("resume"))

    async def cancel(self):
        self.post(self.people.write("cancel", undo=self.rng.random() < 0.6))

    async def roll_back(self):
        if not self.rollbacks:
            return None
        self.rollbacks -= 1
        view = await self.view()
        command = await self.people.order_rollback(view)
        if command is None or self.execution.open:
            return self.post(command)
        body = command[1]
        order = RollbackOrder(to=body["to"], keep=body["keep"], repeat=body["repeat"])
        self.story.append(f"reopened: {body}")
        await start_reopened(
            self.server.client, view, Rollback(command=body["id"], order=order, reopens=True)
        )
        return None


async def superseded(execution):
    """Only a stale attempt waits for history that is not there, until its worker stops it."""
    raise Superseded


def told(events):
    parts = []
    for event in events:
        if hasattr(event, "report"):
            result = event.report.result
            shown = {k: v for k, v in result.to_json().items() if k in _SHOWN}
            parts.append(f"job {event.job} {type(result).__name__} {shown}")
        else:
            parts.append(
                f"{event.name} {event.body}" if hasattr(event, "body") else type(event).__name__
            )
    return "; ".join(parts)


_SHOWN = {"next", "fate", "reason", "error", "mark", "retry_seconds"}


async def simulate(seed, kind=Schedule):
    schedule = kind(seed)
    try:
        await schedule.run()
    except Exception as error:
        error.add_note("\n".join(schedule.story[-300:]))
        error.add_note(f"To see this again: python -m tests.simulation {seed}")
        raise
    return schedule
