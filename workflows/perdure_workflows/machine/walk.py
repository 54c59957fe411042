"""Walks a run's position and schedules the next task of each visit (a frame's stay at a node)."""

from itertools import islice

from perdure_protocol import jobs, limits
from perdure_protocol.decisions import ApprovalRequest, Decision, Request
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import ACTING, NodeTask, Place
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.position import Block, ChildResult, Frame, Location, all_visits, item_numbers
from perdure_protocol.records import digest
from perdure_workflows.machine import (
    budget,
    calls,
    catch_ups,
    children,
    grants,
    inbox,
    questions,
    riders,
    tool_calls,
)
from perdure_workflows.machine.scheduling import ready, schedule
from perdure_workflows.machine.turn import Turn


class Walk:
    """One pass over the tree of frames, which starts every job that can start."""

    def __init__(self, turn: Turn, room: int, interrupted: dict[int, jobs.Interrupt]) -> None:
        self.turn, self.run, self.room, self.interrupted = turn, turn.run, room, interrupted

    def frame(self, frame: Frame, above: Location | None, index: int) -> None:
        if not frame.stack:
            return None
        loc = Location(frame.stack[-1], frame, above, index)
        visit = loc.visit
        if len(frame.stack) > 1 and self.records_outcome_under(loc):
            return None
        if id(visit) in self.interrupted or visit.doing == jobs.Interrupt.tag:
            return self.visit(loc)
        void = next((g for g in grants.guarding(self.run.graph, loc) if g.shown is None), None)
        if void and visit.job is None and visit.doubt is None and not visit.awaited:
            grants.ask_again(self.turn, loc, void.node, supersedes=False)
            return self.frame(frame, above, index)
        if visit.block is not None:
            self.block(loc, visit.block)
        return self.visit(loc)

    def records_outcome_under(self, detour: Location) -> bool:
        """Whether a suspended effect was resolved. The detour goes on from the state after it."""
        below = detour.frame.model_copy(update={"stack": detour.frame.stack[:-1]})
        resolved = (each.visit.has_outcome and not each.visit.blocked for each in all_visits(below))
        return Rule.DETOURS_OUTLIVE_OUTCOMES.applies(self.run) and any(resolved)

    def visit(self, loc: Location) -> None:
        if self.room > 0 and ready(self.turn, loc.visit) and (task := self.task(loc)):
            self.start(loc, task)

    def block(self, loc: Location, block: Block) -> None:
        width = self.run.graph.nodes[loc.visit.node].concurrency
        for index, frame in list(block.frames.items()):
            if block.error or index in block.failing:
                self.wind_down(loc, block, index)
            elif not frame.stack:
                block.results[index] = ChildResult(state=block.frames.pop(index).state)
                loc.visit.decided = questions.together(loc.visit.decided, frame.decided)
                if block.kind == "fan_out":
                    _take_over_past(loc.frame, frame)
        while block.started < block.count and len(block.frames) < width and not block.error:
            index, block.started = block.started, block.started + 1
            key_seed = digest(loc.visit.key, index)
            graph = loc.frame.graph if block.kind == "fan_out" else loc.visit.node
            frame = Frame(graph=graph, state=block.state(index), key_seed=key_seed)
            self.turn.go(frame, block.first(index))
            if frame.stack:
                block.frames[index] = frame
            else:
                block.results[index] = ChildResult(state=frame.state)
        for index, frame in islice(list(block.frames.items()), width):
            if not block.error and index not in block.failing:
                self.frame(frame, loc, index)

    def wind_down(self, loc: Location, block: Block, index: int) -> None:
        """Discards a failed child of a block, once the outcomes of its effects are known."""
        inside = list(all_visits(block.frames[index], loc, index))
        for each in inside:
            self.turn.cancel_child(each)
        unsettled = [each for each in inside if each.visit.doubt or each.visit.doing in ACTING]
        if not unsettled and (salvaged := tool_calls.salvage(self.turn, loc, inside)):
            unsettled = [salvaged]
        for each in unsettled:
            self.visit(each)
        if not unsettled:
            self.turn.drop(inside, "its block failed")
            error = block.failing.pop(index, block.error)
            assert error is not None
            room = {"message": error.message[: limits.ERROR_CHARS_PER_BLOCK // block.count]}
            block.results[index] = ChildResult(error=error.model_copy(update=room))
            del block.frames[index]

    def task(self, loc: Location) -> NodeTask | None:
        visit, frame, now_ms = loc.visit, loc.frame, self.turn.now_ms
        spec = self.run.graph.nodes[visit.node]
        if id(visit) in self.interrupted:
            return self.interrupted[id(visit)]
        if call := calls.of_visit(self.turn, visit, spec):
            return call
        if spec.kind != "approval" and visit.request and not questions.is_due_again(visit, spec):
            return self.approval(loc, visit.request)
        match spec.kind:
            case "node" if spec.local and visit.detour is None:
                room = self.run.graph.graphs[frame.graph].max_steps - frame.steps
                return jobs.RunNode(room=room, passed=dict(frame.passed))
            case "node":
                return jobs.RunNode(call_end=visit.call_end)
            case "effect" if visit.awaited:
                return children.look(self.turn, visit, visit.awaited)
            case "effect":
                kept = self.kept(loc)
                if visit.twin is not None:
                    return None
                if spec.child and visit.child is None:
                    visit.child = children.named(spec.child, self.name(loc), kept)
                    self.run.has_children = True
                return jobs.RunEffect(
                    grants=grants.guarding(self.run.graph, loc),
                    doubt=visit.doubt,
                    resolved=visit.resolution.set if visit.resolution else None,
                    built=visit.resolution.built if visit.resolution else [],
                    kept=kept,
                    late=visit.resolution.late if visit.resolution else None,
                    child=visit.child.id if visit.child else None,
                    depth=self.run.parent.depth if self.run.parent and spec.child else 0,
                    labels=self.run.labels if spec.child else {},
                    call_end=visit.call_end,
                )
            case "approval":
                return self.approval(loc, visit.request)
            case "receive":
                return inbox.offer(self.turn, loc)
            case "sleep" if visit.wake_ms is None:
                return jobs.StartSleep()
            case "sleep":
                return jobs.EndSleep() if (visit.wake_ms or 0) <= now_ms else None
        if (block := visit.block) is None:
            return jobs.Open(grants=grants.guarding(self.run.graph, loc))
        if block.frames:
            return None
        if block.error:
            return jobs.Join(error=block.error)
        results = [block.results[index] for index in range(block.count)]
        return jobs.Join(source=block.source, results=results)

    def kept(self, loc: Location) -> LedgerEntry | None:
        """The outcome that a rollback kept for this visit, which claims it by taking its key."""
        visit, kept = loc.visit, self.run.kept
        if kept and visit.key is None:
            claimed = {progress.key for progress in self.run.all_progress()}
            free = [e for e in kept if e.node == visit.node and e.key not in claimed]
            visit.key = next((effect.key for effect in free if effect.items == loc.items), None)
            if visit.key is None:
                twins = [effect for effect in free if _fits_no_item(effect, loc)]
                if Rule.DISTINCT_TWINS.applies(self.run):
                    offered = {each.visit.twin for each in all_visits(self.run.root)}
                    here = item_numbers(loc.path)  # A migration may have renamed the nodes.
                    twins.sort(key=lambda e: (item_numbers(e.path) != here, e.key in offered))
                visit.twin = next((effect.key for effect in twins), None)
        if visit.twin is not None:
            self.name(loc)
            reason = (
                f"Effect '{loc.path}' was kept, but for another item or other arguments. If this "
                f"is the same effect, run `perdure resolve {self.turn.id} --done` to reuse that "
                f"outcome. If not, run `perdure resolve {self.turn.id} --retry` to do it."
            )
            self.turn.block(visit, "kept", reason, loc)
        return next((effect for effect in kept if effect.key == visit.key), None)

    def name(self, loc: Location) -> str:
        """Returns the visit's key, assigning one on first use."""
        run, visit, frame = self.run, loc.visit, loc.frame
        if visit.key is None:
            count = frame.keyed[visit.node] = frame.keyed.get(visit.node, 0) + 1
            visit.key = digest(run.uid, run.epoch, frame.key_seed, visit.node, count)
        return visit.key

    def approval(self, loc: Location, request: Request | None) -> NodeTask | None:
        if request is None:
            return jobs.Ask()
        if request.decision:
            return self.apply(request, request.decision, final=True)
        if request.ballots:
            return self.apply(request, request.ballots[0].decision, final=request.terms.quorum == 1)
        if loc.visit.verify and self.run.graph.nodes[loc.visit.node].kind == "approval":
            return jobs.Ask()
        if request.notice_due:
            shown = ApprovalRequest.of(request, self.turn.id, loc.path, self.turn.now_ms)
            return jobs.Notify(request=shown.model_dump(mode="json", exclude={"pending"}))
        return None

    def apply(self, request: Request, decision: Decision, *, final: bool) -> NodeTask:
        task = jobs.ApplyDecision(decision=decision, binding=request.terms.binding, final=final)
        task.built = [] if request.decision else request.ballots[0].built
        if decision.approved and Rule.DEPLOYED_APPROVAL_RULES.applies(self.run):
            task.waited_ms = decision.at_ms - request.opened_ms
            task.answer_schema = request.terms.answer_schema
        return task

    def start(self, loc: Location, task: NodeTask) -> None:
        run, visit, frame = self.run, loc.visit, loc.frame
        if not budget.allows(self.turn, loc, task):
            return
        key = self.name(loc)
        if riders.has_done(self.turn, loc, task):
            return
        if isinstance(task, jobs.Notify):
            key = digest(task.request["id"], task.request["escalated"])
        if isinstance(task, jobs.RunEffect) and not visit.intended and task.kept is None:
            visit.intended = True
            # A run that was reopened comes back to the doubts with which it closed.
            if not (visit.doubt and Rule.DOUBT_OUTLIVES_REOPENING.applies(run)):
                run.intents += 1
                self.turn.account(loc, "intended", f"intended, with key {visit.key}")
        around = loc.owner.above
        rides = Rule.RIDERS.applies(run)
        place = Place(
            node=visit.node,
            path=None if loc.path == visit.node else loc.path,
            key=key,
            state=loc.state,
            outer=around.state if around and run.graph.nodes[visit.node].outer else None,
            visit=loc.number,
            attempt=visit.attempts + 1,
            failures=visit.failures,
            delays=visit.delays,
            decision=frame.decision,
            error=frame.error,
            last_error=visit.last_error,
            crowd=limits.CONCURRENCY - self.room,
            lean=loc.lean,
            in_outage=visit.outage is not None,
            guarded=rides and loc.guarded,
            answers=visit.answers,
            base=loc.base,
            copies=catch_ups.copies(run.graph, loc),
            opened=catch_ups.opened(run.graph, loc),
            doubted=catch_ups.doubted(run.graph, loc),
        )
        self.room -= 1
        schedule(self.turn, visit, task, place, riders.exits(self.turn, loc))
        if sum(run.segment.heavy.values()) >= limits.HEAVY_JOBS_BYTES:
            self.room = 0


def _take_over_past(frame: Frame, branch: Frame) -> None:
    """What a branch of a fan-out has passed and done, its graph has."""
    for node, count in branch.passed.items():
        frame.passed[node] = frame.passed.pop(node, 0) + count
    frame.acted = list(dict.fromkeys([*frame.acted, *branch.acted]))


def _fits_no_item(effect: LedgerEntry, loc: Location) -> bool:
    """Whether this kept effect matches no item of the maps around `loc`."""
    maps = [each.block for each in loc.outwards() if each.block and each.is_item]
    if len(effect.items) != len(maps):
        return True
    for mark, own, block in reversed(list(zip(effect.items, loc.items, maps, strict=True))):
        if mark != own:  # If another item has this mark, its own inner maps check the rest.
            return mark not in block.marks
    return False
