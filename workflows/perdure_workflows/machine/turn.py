"""`Turn`: the context for handling one event, with the operations that all the rules share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from perdure_protocol import limits
from perdure_protocol.causes import Cause, CauseKind
from perdure_protocol.decisions import Ballot, Decision
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import ContinueAsNew
from perdure_protocol.ledger import LedgerEntry, Undoing
from perdure_protocol.manifest import END
from perdure_protocol.outbox import CancelChild, Errand
from perdure_protocol.position import Frame, Location, NodeError, Progress, Visit
from perdure_protocol.results import Prepared, Rider
from perdure_protocol.run import Ending, Entry, EntryKind, Outbox, Past, Run, Verdict
from perdure_protocol.statuses import Closed
from perdure_workflows.machine.outputs import Abandon, Output

ACCEPTED = Verdict(outcome="accepted")
PENDING = Verdict(outcome="pending")
ANY_NODE = ""
"""In `Run.withdrawn`: the next request replaces that one, at whichever node it opens."""


def refused(reason: str, decided_by: str | None = None) -> Verdict:
    return Verdict(outcome="refused", reason=reason, decided_by=decided_by)


@dataclass
class Turn:
    id: str
    run: Run
    now_ms: int
    upgrade: int = 0
    """The format to which this event's worker asks to upgrade the run, or 0."""
    silent: bool = False
    """Leaves out what only Temporal is told: timers, summaries and the bytes of jobs. That is for
    reading a segment that has ended, and must change nothing else."""
    outputs: list[Output] = field(default_factory=list)
    riders: dict[str, Rider] = field(default_factory=dict)
    """Those that came with this event, by their task."""
    due: list[tuple[Location, Rider]] = field(default_factory=list)
    """The riders whose task has come up, and which are yet to be applied."""
    prepared: dict[str | None, Prepared] = field(default_factory=dict)
    """By a visit's key: the arguments of its call, if those came with this event."""

    def log(self, kind: EntryKind, summary: str, loc: Location | None = None, **more: Any) -> None:
        if loc is not None:
            more |= {"node": loc.visit.node, "path": loc.path}
        entry = Entry(kind=kind, at_ms=self.now_ms, step=self.run.step, summary=summary, **more)
        self.outputs.append(entry)
        if self.run.run_task.doing == ContinueAsNew.tag:
            self.run.segment.late.append(entry)
        # A run that ends logs as `left` what it cannot undo, and that settles no doubt.
        if (effect := entry.effect) and not (effect.status == "left" and self.run.ending):
            for lost in (each for each in self.run.lost if each.effect.key == effect.key):
                news = {"status": effect.status, "step": effect.step}
                lost.effect = lost.effect.model_copy(update=news)

    def warn(self, warning: str) -> None:
        """Says in the status, from now on, what turned out otherwise than the run had been told."""
        self.log("try", "warning", detail=warning)
        self.run.warnings = [*self.run.warnings, warning][-limits.REMEMBERED_WARNINGS :]

    def account(self, loc: Location, status: str, summary: str, **more: Any) -> None:
        """Writes to the ledger what is now known of the effect at `loc`."""
        self.log("effect", summary, loc, effect=self.entry(loc, status, **more))

    def entry(self, loc: Location, status: str, **more: Any) -> LedgerEntry:
        fields = {"step": self.run.step + 1, "status": status, **more}
        if (child := loc.visit.child) is not None:
            fields |= {"child": child.id, "counted": child.counted}
        return LedgerEntry(
            key=loc.visit.key or "",
            node=loc.visit.node,
            path=loc.path,
            items=loc.items,
            versions=self.run.graph.versions,
            **fields,
        )

    def settle(self, command: str, verdict: Verdict) -> None:
        _remember(self.run.verdicts, command, verdict, limits.REMEMBERED_COMMANDS)

    def turn_down(self, loc: Location, ballot: Ballot, verdict: Verdict) -> None:
        """Refuses a queued decision. Its sender may be long gone, so the log tells of it."""
        self.settle(ballot.command, verdict)
        if Rule.BALLOTS_LOGGED.applies(self.run):
            summary = f"queued {ballot.kind} of {ballot.decision.request} refused"
            self.log("command", summary, loc, by=ballot.decision.by, detail=verdict.reason)

    def name(self, progress: Progress, loc: Location | None) -> str:
        """What a status calls a piece of work, at the start of a sentence."""
        if loc is not None:
            return f"{'Effect' if progress.intended else 'Node'} '{loc.path}'"
        if progress is self.run.run_task or progress is self.run.outbox:
            return f"Run {self.id}"
        return f"The undo of '{self.run.undos[0].effect.path}'"

    def retire(self, request: str, decision: Decision | None) -> None:
        brief = decision and decision.model_copy(update=_UNREMEMBERED)
        _remember(self.run.past, request, Past(decision=brief), limits.REMEMBERED_REQUESTS)

    def abandon(self, progress: Progress) -> None:
        """Stops waiting for a job. Any result that it returns later is ignored."""
        if progress.job is not None:
            self.outputs.append(Abandon(progress.job))
            progress.job = progress.doing = None

    def block(
        self,
        progress: Progress,
        kind: CauseKind,
        reason: str,
        loc: Location | None = None,
        error: NodeError | None = None,
    ) -> None:
        progress.blocked, progress.trouble = True, reason
        progress.not_before_ms = progress.outage = None
        if Rule.CAUSES.applies(self.run):
            undone = progress.effect.node if isinstance(progress, Undoing) else None
            progress.cause = Cause(kind=kind, node=loc.visit.node if loc else undone)
            if error is not None:
                progress.cause.error = error.type
                progress.cause.message = error.message[: limits.SUMMARY_MESSAGE_CHARS] or None
        if error is None:
            progress.traceback = None
        self.log("blocked", "blocked", loc, detail=reason)

    def end(self, status: Closed, reason: str | None = None, *, undo: bool = False) -> None:
        """Marks the run as ending. It closes once its effects in flight and its undos finish."""
        if self.run.ending is None:
            undo |= status == "failed" and bool(
                self.run.manifest and self.run.graph.undo_on_failure
            )
            self.run.ending = Ending(status=status, reason=reason, undo=undo)

    def add_to_reason(self, sentence: str) -> None:
        """Adds to why the run ends. That may be a user's words, which seldom have a full stop."""
        ending = self.run.ending
        assert ending is not None
        if not Rule.FULL_STOPS.applies(self.run):
            ending.reason = f"{ending.reason} {sentence}"
        elif said := (ending.reason or "").rstrip():
            stop = "" if said.rstrip("'\")").endswith((".", "!", "?")) else "."
            ending.reason = f"{said}{stop} {sentence}"
        else:
            ending.reason = sentence

    def send(self, errand: Errand) -> None:
        """Puts an errand in the outbox."""
        self.run.outbox = self.run.outbox or Outbox()
        self.run.outbox.errands.append(errand)

    def outwait(self, child: str) -> None:
        """Keeps an exclusive run from passing its key on before that child has stopped."""
        if self.run.exclusive:
            self.run.stopping = [*self.run.stopping, child][-limits.CONCURRENCY :]

    def cancel_child(self, loc: Location) -> None:
        """Nobody is left to take the outcome of a child that this visit waits for."""
        if (child := loc.visit.awaited) is not None:
            loc.visit.child = None
            if not child.inherited:
                self.send(CancelChild(child=child.id))
                self.outwait(child.id)
                self.log("try", "its child is told to cancel", loc, detail=child.id)

    def go(self, frame: Frame, node: str) -> None:
        frame.stack = [] if node == END else [Visit(node=node, since=self.run.step)]

    def drop(self, dropped: Iterable[Location], why: str) -> None:
        """Discards visits that will not finish, and refuses the commands that wait on them."""
        for loc in list(dropped):
            visit = loc.visit
            self.abandon(visit)
            if visit.yet_to_happen:
                self.account(loc, "not_done", "not done")
            visit.intended = False
            if visit.resolution and not visit.resolution.late:
                self.settle(visit.resolution.command, refused(f"It came too late: {why}."))
            visit.resolution = None
            self.withdraw(loc, why)
            self.cancel_child(loc)

    def withdraw(self, loc: Location, why: str) -> None:
        if (request := loc.visit.request) is not None:
            for ballot in request.ballots:
                self.turn_down(loc, ballot, refused(f"Request {request.id} is void: {why}."))
            self.retire(request.id, None)
            self.log("request", f"request {request.id} is void: {why}", loc)
            loc.visit.request, loc.visit.reasked = None, True


_UNREMEMBERED = {"comment": None, "edit": None, "answer": None}


def _remember(table: dict[str, Any], key: str, value: Any, limit: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
