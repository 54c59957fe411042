"""What a run does next. Work on the run as a whole is a barrier: all else drains before it."""

from itertools import islice

from pydantic_core import to_json

from perdure_strategies import jobs, limits
from perdure_strategies.decisions import ApprovalRequest, Request
from perdure_strategies.jobs import Job, NodeTask, Place, RunTask
from perdure_strategies.ledger import LedgerEntry
from perdure_strategies.position import Block, Effort, Frame, Result, Site, sites
from perdure_strategies.records import FORMAT, digest
from perdure_strategies.values import refs_in
from perdure_workflows.machine.events import Close, Schedule
from perdure_workflows.machine.run import Run
from perdure_workflows.machine.turn import Turn, refused

_ERROR_CHARS_PER_BLOCK = 400_000  # Shared by its children, so that the join fits in one payload.
_ACTING = ("Perform", "Undo")


def advance(turn: Turn) -> None:
    run = turn.run
    run.spent = None
    if run.chore.blocked:
        return
    if run.root is not None and not (run.root.stack or run.undos or run.held):
        turn.end("completed")
    if run.ending and not run.rollback:
        for site in sites(run.root, held=True):
            if site.visit.doing not in _ACTING:
                turn.abandon(site.visit)
    in_flight = len(flying := {e.job for e in run.efforts() if e.job is not None})
    run.segment.heavy = {job: size for job, size in run.segment.heavy.items() if job in flying}
    if run.chore.job is not None:
        return
    if run.ending and not (run.rollback or run.undos or run.ending.undo):
        if not in_flight:
            _close(turn)
    elif (chore := _chore(run)) is not None:
        if not in_flight and _ready(turn, run.chore):
            run.segment.late = []
            _schedule(turn, run.chore, chore, f"perdure.{type(chore).__name__.lower()}")
    elif run.undos:
        _undo(turn)
    elif run.root is not None and not (run.paused or run.held):
        laden = sum(run.segment.heavy.values()) >= limits.HEAVY_JOBS_BYTES
        _Walk(turn, 0 if laden else limits.CONCURRENCY - in_flight).frame(run.root, None, 0)


def _chore(run: Run) -> RunTask | None:
    segment = run.segment
    full = segment.events >= run.segment_events or segment.size >= limits.SEGMENT_BYTES
    overdue = segment.events >= segment.postponed or segment.size >= limits.HISTORY_BYTES
    if run.bind is not None:
        return run.bind
    if run.rollback is not None and run.rollback.reopens:  # It must verify its past before all.
        return jobs.Plan(order=run.rollback.order, reopens=True)
    if full and overdue:
        return jobs.Seal(events=segment.events, refs=list(dict.fromkeys(refs_in(run))))
    if run.rollback is not None:
        return jobs.Plan(order=run.rollback.order)
    if run.ending and run.ending.undo and not run.undos:
        return jobs.Plan()
    if run.outdated:
        root = None if run.ending or run.root is None else run.root.model_copy(deep=True)
        return jobs.Migrate(manifest=run.graph, root=root, owed=list(run.owed), target=run.target)
    return run.probe


def _ready(turn: Turn, effort: Effort) -> bool:
    return effort.job is None and not effort.blocked and (effort.not_before_ms or 0) <= turn.now_ms


def _schedule(
    turn: Turn, effort: Effort, task: NodeTask | RunTask, name: str, place: Place | None = None
) -> None:
    run = turn.run
    run.jobs += 1
    effort.job, effort.doing, effort.not_before_ms = run.jobs, type(task).__name__, None
    effort.attempts += 1
    job = Job(
        format=FORMAT,
        number=run.jobs,
        task=task,
        place=place,
        uid=run.uid,
        subject=run.subject,
        now_ms=turn.now_ms,
        left=list(run.left),
        pinned=run.pinned,
        fenced=effort.delays > 0,
        parked=(run.stall or "") if run.probe and effort is run.chore else None,
    )
    if run.manifest is not None:
        job.version, job.fingerprint = run.graph.version, run.graph.fingerprint
        job.options = run.graph.options
    size = min(len(to_json(job.to_json())), limits.EVENT_BYTES)
    run.segment.size += size
    if size > limits.HEAVY_JOB_BYTES:
        run.segment.heavy[job.number] = size
    turn.outputs.append(Schedule(job, name, eager=run.segment.eager and job.parked is None))


def _undo(turn: Turn) -> None:
    undo = turn.run.undos[0]
    effect = undo.effect
    if _ready(turn, undo) and effect.after is not None:
        place = Place(
            node=effect.node,
            path=effect.path,
            key=undo.key or "",
            state=effect.after,
            attempt=undo.attempts + 1,
            failures=undo.failures,
            delays=undo.delays,
        )
        task = jobs.Undo(versions=effect.versions, doubt=undo.doubt)
        _schedule(turn, undo, task, f"{effect.node}:undo", place)


def _close(turn: Turn) -> None:
    run = turn.run
    ending = run.ending
    assert ending is not None
    doubts = [s.path for s in sites(run.root, held=True) if s.visit.doubt and s.visit.intended]
    if doubts:
        ending.reason = f"{ending.reason} The outcome of {', '.join(doubts[:10])} is unknown."
    turn.drop(sites(run.root, held=True), f"the run is {ending.status}")
    for message in run.inbox:
        turn.settle(message.id, refused(f"Run {turn.id} ended before it read the message."))
    if run.inbox:
        turn.log("message", f"{len(run.inbox)} left unread")
    if not ending.logged:
        turn.log("end", ending.status, detail=ending.reason)
    run.inbox, run.stall, run.probe = [], None, None
    run.closed = ending.logged = True
    turn.outputs.append(Close(ending))


class _Walk:
    """One pass over the tree of frames, which starts every job that can start."""

    def __init__(self, turn: Turn, room: int) -> None:
        self.turn, self.run, self.room = turn, turn.run, room

    def frame(self, frame: Frame, above: Site | None, index: int) -> None:
        if not frame.stack:
            return None
        site = Site(frame.stack[-1], frame, above, index)
        visit = site.visit
        void = next((grant for grant in self.turn.guards(site) if grant.shown is None), None)
        if void and visit.job is None and visit.doubt is None:
            self.turn.ask_again(site, void.node, supersedes=False)
            return self.frame(frame, above, index)
        if visit.block is not None:
            self.block(site, visit.block)
        if self.room > 0 and _ready(self.turn, visit) and (task := self.task(site)) is not None:
            self.start(site, task)
        return None

    def block(self, site: Site, block: Block) -> None:
        width = self.run.graph.nodes[site.visit.node].concurrency
        for index, frame in list(block.frames.items()):
            if block.error or index in block.failing:
                self.wind_down(site, block, index)
            elif not frame.stack:
                block.results[index] = Result(state=block.frames.pop(index).state)
        while block.started < block.count and len(block.frames) < width and not block.error:
            index, block.started = block.started, block.started + 1
            trail = digest(site.visit.key, index)
            frame = Frame(graph=site.visit.node, state=block.state(index), trail=trail)
            self.turn.go(frame, block.first(index))
            if frame.stack:
                block.frames[index] = frame
            else:
                block.results[index] = Result(state=frame.state)
        for index, frame in islice(list(block.frames.items()), width):
            if not block.error and index not in block.failing:
                self.frame(frame, site, index)

    def wind_down(self, site: Site, block: Block, index: int) -> None:
        inside = list(sites(block.frames[index], site, index, held=True))
        if not any(each.visit.doing in _ACTING for each in inside):
            self.turn.drop(inside, "its block failed")
            error = block.failing.pop(index, block.error)
            assert error is not None
            room = {"message": error.message[: _ERROR_CHARS_PER_BLOCK // block.count]}
            block.results[index] = Result(error=error.model_copy(update=room))
            del block.frames[index]

    def task(self, site: Site) -> NodeTask | None:
        visit, frame, now_ms = site.visit, site.frame, self.turn.now_ms
        spec = self.run.graph.nodes[visit.node]
        match spec.kind:
            case "node" if spec.local and visit.errand is None:
                room = self.run.graph.graphs[frame.graph].max_steps - frame.steps
                return jobs.Act(room=room, passed=dict(frame.passed))
            case "node":
                return jobs.Act()
            case "effect":
                return jobs.Perform(
                    grants=self.turn.guards(site),
                    doubt=visit.doubt,
                    resolved=visit.resolution.set if visit.resolution else None,
                    kept=self.kept(site),
                )
            case "approval":
                return self.approval(site, visit.request)
            case "receive":
                return self.receive(site, spec.wait_seconds)
            case "sleep" if visit.wake_ms is None:
                return jobs.Doze()
            case "sleep":
                return jobs.Wake() if (visit.wake_ms or 0) <= now_ms else None
        if (block := visit.block) is None:
            return jobs.Open(grants=self.turn.guards(site))
        if block.frames:
            return None
        if block.error:
            return jobs.Join(error=block.error)
        results = [block.results[index] for index in range(block.count)]
        return jobs.Join(source=block.source, results=results)

    def kept(self, site: Site) -> LedgerEntry | None:
        """The outcome that a rollback kept for this visit. The visit claims it by its key."""
        visit, kept = site.visit, self.run.kept
        if kept and visit.key is None:
            claimed = {effort.key for effort in self.run.efforts()}
            anywhere = self.run.graph.nodes[visit.node].any_item
            for effect in kept:
                here = effect.node == visit.node and (anywhere or effect.items == site.items)
                if here and effect.key not in claimed:
                    visit.key = effect.key
                    break
        return next((effect for effect in kept if effect.key == visit.key), None)

    def approval(self, site: Site, request: Request | None) -> NodeTask | None:
        if request is None:
            return jobs.Ask()
        if request.decision:
            return jobs.Conclude(decision=request.decision, binding=request.terms.binding)
        if request.ballots:
            return jobs.Conclude(
                decision=request.ballots[0].decision,
                binding=request.terms.binding,
                final=request.terms.quorum == 1,
            )
        if site.visit.verify:
            return jobs.Ask()
        if request.notice_due:
            shown = ApprovalRequest.of(request, self.turn.id, site.path, self.turn.now_ms)
            return jobs.Notify(request=shown.model_dump(mode="json"))
        return None

    def receive(self, site: Site, wait_seconds: float | None) -> NodeTask | None:
        visit, now_ms = site.visit, self.turn.now_ms
        if self.run.inbox:
            others = (each.visit for each in sites(self.run.root, held=True))
            claimed = {other.message for other in others if other is not visit}
            for message in self.run.inbox:
                if message.id not in claimed and visit.message in (None, message.id):
                    visit.message = message.id
                    return jobs.Deliver(message=message.body)
        if wait_seconds is not None and visit.wake_ms is None:
            visit.wake_ms = now_ms + round(wait_seconds * 1000)
        return jobs.Deliver() if visit.wake_ms is not None and visit.wake_ms <= now_ms else None

    def start(self, site: Site, task: NodeTask) -> None:
        run, visit, frame = self.run, site.visit, site.frame
        if not self.may_start(site, task):
            return
        if visit.key is None:
            count = frame.keyed[visit.node] = frame.keyed.get(visit.node, 0) + 1
            visit.key = digest(run.uid, run.epoch, frame.trail, visit.node, count)
        if isinstance(task, jobs.Perform) and not visit.intended and task.kept is None:
            visit.intended = True
            run.intents += 1
            self.turn.account(site, "intended", f"intended, with key {visit.key}")
        around = site.owner.above
        blocks = (each.visit.block for each in site.outwards())
        place = Place(
            node=visit.node,
            path=None if site.path == visit.node else site.path,
            key=digest(task.request["id"], task.request["escalated"])
            if isinstance(task, jobs.Notify)
            else visit.key,
            state=site.state,
            outer=around.state if around and run.graph.nodes[visit.node].outer else None,
            visit=frame.passed.get(visit.node, 0) + 1,
            attempt=visit.attempts + 1,
            failures=visit.failures,
            delays=visit.delays,
            decision=frame.decision,
            error=frame.error,
            last_error=visit.last_error,
            crowd=limits.CONCURRENCY - self.room,
            lean=any(b and b is not visit.block and b.count > limits.INLINE_ITEMS for b in blocks),
        )
        plain = isinstance(task, jobs.Act | jobs.Perform | jobs.Deliver)
        name = visit.node if plain else f"{visit.node}:{type(task).__name__.lower()}"
        self.room -= 1
        _schedule(self.turn, visit, task, name, place)
        if sum(run.segment.heavy.values()) >= limits.HEAVY_JOBS_BYTES:
            self.room = 0

    def may_start(self, site: Site, task: NodeTask) -> bool:
        """Holds a run to its budget and to max_steps. An effect in doubt is always settled."""
        run, visit = self.run, site.visit
        if not isinstance(task, jobs.Act | jobs.Perform | jobs.Open) or visit.doubt:
            return True
        most = run.graph.graphs[site.frame.graph].max_steps
        if site.frame.steps >= most:
            reason = (
                f"Run {self.turn.id} took {most} steps with no message or decision, so it may be "
                f"in an endless loop at '{site.path}'. Run `perdure resume {self.turn.id}` to "
                "allow as many again, or raise max_steps."
            )
            self.turn.block(visit, reason, site)
            return False
        return self.affordable(metered=run.graph.nodes[visit.node].metered)

    def affordable(self, *, metered: bool) -> bool:
        run = self.run
        budgets = [budget.limits() for budget in (run.graph.budget, run.budget) if budget]
        for name, limit in {k: v for budget in budgets for k, v in budget.items()}.items():
            used = getattr(run.usage, name)
            if metered and name == "requests":  # Count those in flight, or a map would overshoot.
                flying = (s.visit for s in sites(run.root) if s.visit.doing == "Act")
                ahead = sum(run.graph.nodes[visit.node].metered for visit in flying)
                if used < limit <= used + ahead:
                    return False
            if used > limit or (metered and used == limit):
                run.spent = (
                    f"Run {self.turn.id} has used {used:g} of its budget of {limit:g} {name}. "
                    f"Raise it with `perdure budget {self.turn.id} --{name} N`."
                )
                return False
        return True
