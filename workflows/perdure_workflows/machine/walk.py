"""Finds the next task of each active visit."""

from itertools import islice

from perdure_protocol import jobs, limits
from perdure_protocol.decisions import ApprovalRequest, Request
from perdure_protocol.jobs import NodeTask, Place
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.position import Block, Frame, Result, Site, sites
from perdure_protocol.records import digest
from perdure_workflows.machine import grants
from perdure_workflows.machine.scheduling import ACTING, ready, schedule
from perdure_workflows.machine.turn import Turn

_ERROR_CHARS_PER_BLOCK = 400_000  # Shared by its children, so that the join fits in one payload.


class Walk:
    """One pass over the tree of frames, which starts every job that can start."""

    def __init__(self, turn: Turn, room: int) -> None:
        self.turn, self.run, self.room = turn, turn.run, room

    def frame(self, frame: Frame, above: Site | None, index: int) -> None:
        if not frame.stack:
            return None
        site = Site(frame.stack[-1], frame, above, index)
        visit = site.visit
        void = next((g for g in grants.guarding(self.run.graph, site) if g.shown is None), None)
        if void and visit.job is None and visit.doubt is None:
            grants.ask_again(self.turn, site, void.node, supersedes=False)
            return self.frame(frame, above, index)
        if visit.block is not None:
            self.block(site, visit.block)
        return self.visit(site)

    def visit(self, site: Site) -> None:
        if self.room > 0 and ready(self.turn, site.visit) and (task := self.task(site)):
            self.start(site, task)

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
        """Lets go of a child of a failing block, once it is known what its effects did."""
        inside = list(sites(block.frames[index], site, index, held=True))
        unsettled = [each for each in inside if each.visit.doubt or each.visit.doing in ACTING]
        for each in unsettled:
            self.visit(each)
        if not unsettled:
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
                kept = self.kept(site)
                if visit.twin is not None:
                    return None
                return jobs.Perform(
                    grants=grants.guarding(self.run.graph, site),
                    doubt=visit.doubt,
                    resolved=visit.resolution.set if visit.resolution else None,
                    kept=kept,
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
            return jobs.Open(grants=grants.guarding(self.run.graph, site))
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
            free = [e for e in kept if e.node == visit.node and e.key not in claimed]
            visit.key = next((effect.key for effect in free if effect.items == site.items), None)
            if visit.key is None:
                visit.twin = next((e.key for e in free if _fits_no_item(e, site)), None)
        if visit.twin is not None:
            self.name(site)
            reason = (
                f"Effect '{site.path}' was kept, but for another item or other arguments. If this "
                f"is the same effect, run `perdure resolve {self.turn.id} --done` to reuse that "
                f"outcome. If not, run `perdure resolve {self.turn.id} --retry` to do it."
            )
            self.turn.block(visit, reason, site)
        return next((effect for effect in kept if effect.key == visit.key), None)

    def name(self, site: Site) -> str:
        """The visit's key."""
        run, visit, frame = self.run, site.visit, site.frame
        if visit.key is None:
            count = frame.keyed[visit.node] = frame.keyed.get(visit.node, 0) + 1
            visit.key = digest(run.uid, run.epoch, frame.trail, visit.node, count)
        return visit.key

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
        key = self.name(site)
        if isinstance(task, jobs.Notify):
            key = digest(task.request["id"], task.request["escalated"])
        if isinstance(task, jobs.Perform) and not visit.intended and task.kept is None:
            visit.intended = True
            run.intents += 1
            self.turn.account(site, "intended", f"intended, with key {visit.key}")
        around = site.owner.above
        blocks = (each.visit.block for each in site.outwards())
        place = Place(
            node=visit.node,
            path=None if site.path == visit.node else site.path,
            key=key,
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
        self.room -= 1
        schedule(self.turn, visit, task, place)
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
        budgets = [budget._limits() for budget in (run.graph.budget, run.budget) if budget]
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


def _fits_no_item(effect: LedgerEntry, site: Site) -> bool:
    """Whether no item of the maps around `site` will come for this kept effect."""
    maps = [each.block for each in site.outwards() if each.block and each.in_map]
    if len(effect.items) != len(maps):
        return True
    for mark, own, block in reversed(list(zip(effect.items, site.items, maps, strict=True))):
        if mark != own:  # If it is another item's, the maps inside that one will have their say.
            return mark not in block.marks
    return False
