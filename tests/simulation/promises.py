"""The seven promises, checked against what the world counted and what people were told."""

from collections import Counter, defaultdict

from perdure_protocol import jobs, wire
from perdure_protocol.events import Signaled, Started
from perdure_protocol.position import active_visits
from perdure_protocol.results import GOES_ON, NotYet, Opened, Overtaken, Report
from perdure_protocol.run import Entry, Run
from perdure_workflows.history.rollback_plan import abandoned_steps
from perdure_workflows.machine.outputs import Restart, Schedule
from tests.simulation import replays
from tests.simulation.graphs import EFFECTS, NEWCOMER, STRICT
from tests.simulation.messages import Messages
from tests.simulation.rows import Rows
from tests.simulation.trails import fits

_SNAPSHOTS = (jobs.Bind, jobs.Migrate, jobs.Plan, jobs.ContinueAsNew, jobs.TakeOver, jobs.Open)
# Jobs with no step and no command between them: at one moment, and however long they take.
JOBS_AT_ONCE, JOBS_IN_VAIN = 80, 160


class Judge:
    def __init__(self, shape, world, people, server, ballast):
        self.shape, self.world, self.people, self.server = shape, world, people, server
        self.ballast = ballast.encode()
        self.rows = Rows(shape, world)
        self.messages = Messages(shape, world)
        self.verdicts = {}
        self.log = []
        self.ballots = []
        """The decisions that were queued for a worker, in format 2."""
        self.lenient = None
        """The commands that were written before the approvals' rule became stricter."""
        self.excused = set()
        """The effects whose undo format 1 could try again with no doubt on record."""
        self.in_vain = []
        """When each job since the last step or command was scheduled."""
        self.judged_acts = self.judged_calls = 0
        self.recorded = set()
        """The keys of the visits that have finished."""
        self.spent = set()
        """The requests whose yes an effect has used."""
        self.told = defaultdict(set)
        """All that the log has said of each effect, by its key."""
        self.keys = {}
        self.ruled, self.in_shell = True, False
        self.version, self.unwinding, self.upgraded = 0, False, False

    def saw(self, event, outputs, run):
        """Hears of each event as the machine handles it."""
        if self.in_shell or run.takeover:  # What it does in a copy of its past comes to nothing.
            self.in_shell = not any(isinstance(output, Restart) for output in outputs)
            if self.in_shell:
                return
        self.rows.saw(event, outputs)
        self.messages.saw(event, outputs, run)
        self._not_spinning(event, outputs, run)
        if isinstance(event, Signaled):
            self._heard(event, run)
        elif isinstance(event, Started):
            self._imported(event.opening.ledger)
        for output in outputs:
            if isinstance(output, Schedule) and isinstance(output.job.task, jobs.Upgrade):
                flying = [
                    progress.job for progress in run.all_progress() if progress.job is not None
                ]
                assert flying == [output.job.number], "promise 2: an upgrade is no barrier"
            elif isinstance(output, Schedule) and output.job.place:
                assert run.newest_format == run.format, "it works on in its old format"
                self.keys[output.job.number] = output.job.place.key
                task, halted = output.job.task, run.paused or run.ending
                resolving = isinstance(task, jobs.RunEffect) and (
                    task.resolved is not None or task.call_end is not None
                )
                assert isinstance(task, jobs.Undo) or resolving or not halted, "it will not stop"
            elif isinstance(output, Entry):
                self._read(output, event)

    def _not_spinning(self, event, outputs, run):
        steps = (each for each in outputs if isinstance(each, Entry) and each.kind == "step")
        if isinstance(event, Signaled) or any(steps):
            self.in_vain = []
        elif isinstance(getattr(getattr(event, "report", None), "result", None), NotYet):
            self.in_vain = [at_ms for at_ms in self.in_vain if at_ms == event.at_ms]
        self.in_vain += [event.at_ms for each in outputs if isinstance(each, Schedule)]
        spins = self.in_vain.count(event.at_ms) > JOBS_AT_ONCE or len(self.in_vain) > JOBS_IN_VAIN
        assert not spins, f"promise 6: it spins: {len(self.in_vain)} jobs since step {run.step}"

    def reset(self):
        self.in_shell, self.rows.unanswered, self.messages.offered = True, {}, {}

    def exported(self, entries):
        """An export applies results that no task has seen. These are what it logged of them."""
        self.messages.exported = [entry.summary for entry in entries]
        self.unwinding &= not any(entry.summary.startswith("rolled back") for entry in entries)

    def _imported(self, ledger):
        for effect in ledger:
            self.told[effect.key].add(effect.status)

    def _heard(self, signal, run):
        command = signal.body["id"]
        if run.format == 1:
            if signal.name == "resume" and run.undos:  # There, that is a person's word.
                self.excused.add(run.undos[0].effect.key)
        elif signal.name in ("approve", "reject") and command not in self.verdicts:
            queued = run.verdicts[command].outcome == "pending" and command not in self.ballots
            self.ballots += [command] * queued

    def _read(self, entry, event):
        self.log.append(entry)
        self.upgraded |= entry.kind == "upgrade"
        if entry.kind == "rollback":
            self.ruled = entry.since is not None
        # An unwinding also logs `left`, but only `--repeat` is a person's ruling.
        if entry.effect is not None and (self.ruled or entry.effect.status != "left"):
            self.told[entry.effect.key].add(entry.effect.status)
        if entry.kind == "step" and entry.summary == "finished":
            if hasattr(event, "late"):
                self.recorded.add(event.late.key)
            elif not isinstance(event.report.result, Overtaken):  # Its job reuses a number.
                self.recorded.add(self.keys.get(event.job))
        elif entry.kind == "command" and entry.summary == "cancel":
            self.unwinding = event.body["undo"]
        elif entry.summary.startswith("rolled back"):
            self.unwinding = False

    def after_task(self, run):
        if self.in_shell:
            return
        for command, verdict in run.verdicts.items():
            told = self.verdicts.get(command)
            if told is not None and told.outcome != "pending" and told.outcome != verdict.outcome:
                # A message is accepted into the inbox, and may yet be turned down there.
                assert self.people.sent[command][0] == "send", f"{told} became {verdict}"
            self.verdicts[command] = verdict
        if run.manifest is not None:
            assert run.graph.version >= self.version, "promise 3: it moved backward"
            self.version = run.graph.version

    def after_attempt(self, activity, report, *, stale=False):
        world, job = self.world, activity.job
        calls, self.judged_calls = world.calls[self.judged_calls :], len(world.calls)
        acts, self.judged_acts = world.acts[self.judged_acts :], len(world.acts)
        # A plain node that a frozen worker holds may run late, to no effect: its answer is refused.
        assert stale or self.recorded.isdisjoint(calls), f"promise 1: job {job.number} ran before"
        self.rows.after_attempt(job, stale=stale)
        if report is None and isinstance(activity.mark, Report):
            report = activity.mark
        if report is not None and self.ballast and not isinstance(job.task, _SNAPSHOTS):
            joins = [rider for rider in report.riders if not isinstance(rider.result, Opened)]
            report = report.model_copy(update={"riders": joins, "final": {}})
            written = wire.encode([job.to_json(), report.to_json()]).payload.data
            assert self.ballast not in written, f"promise 7: job {job.number} copies the state"
        if isinstance(job.task, jobs.Undo):
            self._undone_once(job)
        for act in acts:
            self._not_repeated(act)
            self._approved(act)

    def _undone_once(self, job):
        if job.format == 1:  # A later NotDone hides that an idempotent undo had raised.
            lost = self.world.lost_undos
            self.excused |= {a.key for a in lost if self.shape.parts[a.part].kind == "idempotent"}
        for act in self.world.acts:
            assert act.undone <= 1 or act.key in self.excused, f"promise 4: {act} was undone twice"

    def _not_repeated(self, act):
        for other in self.world.acts[: self.world.acts.index(act) + 1]:
            if other is act:
                return
            assert other.key != act.key, f"promise 4: {act} was done twice under one key"
            if other.purpose == act.purpose and not other.undone:
                told = self.told[other.key]
                # In a loop, a kept outcome goes to whichever lap comes to it first.
                allowed = {"left", "kept"} if self.shape.parts[act.part].looped else {"left"}
                assert told & allowed, f"promise 4: {act} silently repeats {other}, which is {told}"

    def _approved(self, act):
        if (gate := self.shape.parts[act.part].gate) is None:
            return
        for command, (name, body) in self.people.sent.items():
            verdict = self.verdicts.get(command)
            if name == "approve" and verdict and verdict.accepted and not verdict.reason:
                terms = self.people.seen[body["request"]].terms
                saw = terms.question, terms.shown | body.get("edit", {})
                wanted = gate, {"where": act.where, "amount": act.amount}
                admitted = self.lenient is None or command in self.lenient
                admitted |= body["by"] in STRICT["approvers"] and terms.quorum == STRICT["quorum"]
                if saw == wanted and admitted and body["request"] not in self.spent:
                    self.spent.add(body["request"])
                    return
        raise AssertionError(f"promise 5: no unused yes covers {act}")

    def at_rest(self, view):
        """Nothing is scheduled and no timer is set, so only a person can move the run."""
        status, run = view.status(), view.run
        assert status.status != "working", f"promise 6: stuck in silence at {status.at}"
        if status.status == "waiting":
            kinds = {run.graph.nodes[loc.visit.node].kind for loc in active_visits(run.root)}
            assert status.approvals or "receive" in kinds, "promise 6: it waits for nothing"
            self._all_answered(run)
            self.messages.at_rest(run, [loc.visit.node for loc in active_visits(run.root)])
        elif status.status == "blocked":
            assert "came to nothing" not in status.reason, f"promise 6: it gave up: {status.reason}"
            heals = self.world.missing and GOES_ON in status.reason
            assert heals or "`perdure " in status.reason, f"promise 6: no mend in: {status.reason}"

    def _all_answered(self, run):
        pending = [self.people.sent[c] for c, v in run.verdicts.items() if v.outcome == "pending"]
        assert not pending, f"promise 6: no verdict will ever come for {pending}"

    async def end(self, view):
        run, timeline = view.run, view.timeline
        live = self.server.latest[view.journal.run_id].machine.run
        assert run == live, "promise 2: the history does not fold into the run"
        written = wire.decode(wire.encode(run.to_json()).payload)
        assert Run.model_validate(written) == run, "the run does not survive JSON"
        self._all_answered(run)
        self._decided_once()
        self._ballots_logged()
        ledger, log = await timeline.ledger(), await timeline.log()
        self._accounted(run, ledger, log)
        self._taken_back(run, ledger)
        if run.ending.status == "completed":
            state = await timeline.value(run.root.state)
            self._whole(run, state["trail" if run.graph.version == 1 else "signed"], log)
            self._labeled(run, state)
        await replays.check(view, self.shape)

    def _labeled(self, run, state):
        """A run has none if it rose from format 1 after its last step."""
        trail = state["trail" if run.graph.version == 1 else "signed"]
        due = {"signed": str(len(trail)), "amount": str(state["amount"])}
        assert run.labels in ({}, due), f"its labels are {run.labels}, and not {due}"

    def _decided_once(self):
        final = Counter()
        for command, (name, body) in self.people.sent.items():
            verdict = self.verdicts.get(command)
            if name in ("approve", "reject") and verdict and verdict.accepted:
                expires_ms = self.people.seen[body["request"]].expires_ms
                assert not expires_ms or body.get("at_ms", 0) < expires_ms, "promise 5: too late"
                final[body["request"]] += not verdict.reason  # A vote short of a quorum has one.
        assert max(final.values(), default=0) <= 1, f"promise 5: decided twice: {final}"

    def _ballots_logged(self):
        """The log tells of each queued decision, and of each that was then refused."""
        due = Counter()
        for command in self.ballots:
            name, body = self.people.sent[command]
            what = f"{'approval' if name == 'approve' else 'rejection'} of {body['request']}"
            due[f"{what} queued for a worker", body["by"]] += 1
            due[f"queued {what} refused", body["by"]] += self.verdicts[command].outcome == "refused"
        missing = due - Counter((entry.summary, entry.by) for entry in self.log)
        assert not missing, f"promise 5: the log lacks {missing}"

    def _accounted(self, run, ledger, log):
        statuses = {effect.key: effect.status for effect in ledger}
        for act in self.world.acts:
            status = statuses.get(act.key)
            if act.key in self.excused or self.shape.parts[act.part].kind == "child":
                continue
            true = ("undone",) if act.undone else ("done", "kept", "left", "unknown")
            told = self.told[act.key]
            doubted = status in ("unknown", "left") and {status, "unknown"} <= told
            assert doubted or status in true, f"promise 4: the ledger says {status} of {act}"
        for warning in run.warnings:  # People here are honest, so nothing is done twice.
            assert "twice" not in warning and "had been told" not in warning, warning
        abandoned = abandoned_steps(log)
        for effect in ledger:
            assert effect.status != "intended", f"promise 4: {effect.path} was never settled"
            if effect.status in ("done", "kept", "undone"):
                assert self.world.find(effect.key), f"promise 4: {effect.path} never happened"
            if effect.status == "done" and effect.step in abandoned:
                told = any(e.path == effect.path and "not undone" in e.summary for e in log)
                assert told, f"promise 4: a rollback passed over {effect.path} in silence"

    def _taken_back(self, run, ledger):
        """After `cancel --undo`, each effect is undone or is said to be left."""
        if self.unwinding:
            left = (run.ending.reason or "").partition("Not undone: ")[2]  # An import keeps this.
            for effect in ledger:
                stands = effect.status in ("done", "kept") and effect.node not in left
                stands &= not any(effect.key in warning for warning in run.warnings)
                assert not stands, f"promise 4: {effect.path} stands"

    def _whole(self, run, trail, log):
        names = [signature.partition("=")[0] for signature in trail]
        caught_up = run.graph.version == 2 and self.shape.ruling == "catch_up"
        assert caught_up <= names.count(NEWCOMER) <= 1, f"promise 3: the newcomer: {names}"
        diverted = self.shape.diverts and NEWCOMER in names
        assert diverted or fits(self.shape.root, [n for n in names if n != NEWCOMER]), (
            f"promises 1 and 3: a step is lost or doubled in {names}"
        )
        given = [signature.partition("=") for signature in trail if "=" in signature]
        assert len(set(given)) == len(given), f"an effect or a message counts twice in {trail}"
        for name, _, key in given:
            if self.shape.parts[name].kind in EFFECTS:
                stands = not self.world.find(key).undone or key in self.excused
                assert stands, f"promise 4: {name} counts, yet is undone"
