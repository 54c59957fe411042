"""The handling of one event: the run, the time, the outputs so far, and the moves all rules use."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from perdure_protocol import limits
from perdure_protocol.decisions import Decision
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import END
from perdure_protocol.position import Effort, Frame, Site, Visit
from perdure_protocol.run import Closed, Ending, Entry, EntryKind, Past, Run, Verdict
from perdure_workflows.machine.outputs import Abandon, Output

ACCEPTED = Verdict(outcome="accepted")
PENDING = Verdict(outcome="pending")


def refused(reason: str, decided_by: str | None = None) -> Verdict:
    return Verdict(outcome="refused", reason=reason, decided_by=decided_by)


@dataclass
class Turn:
    id: str
    run: Run
    now_ms: int
    outputs: list[Output] = field(default_factory=list)

    def log(self, kind: EntryKind, summary: str, site: Site | None = None, **more: Any) -> None:
        if site is not None:
            more |= {"node": site.visit.node, "path": site.path}
        entry = Entry(kind=kind, at_ms=self.now_ms, step=self.run.step, summary=summary, **more)
        self.outputs.append(entry)
        if self.run.chore.doing == "Seal":
            self.run.segment.late.append(entry)

    def account(self, site: Site, status: str, summary: str, **more: Any) -> None:
        """Writes to the ledger what is now known of the effect at `site`."""
        fields = {"step": self.run.step + 1, "status": status, **more}
        effect = LedgerEntry(
            key=site.visit.key or "",
            node=site.visit.node,
            path=site.path,
            items=site.items,
            versions=self.run.graph.versions,
            **fields,
        )
        self.log("effect", summary, site, effect=effect)

    def settle(self, command: str, verdict: Verdict) -> None:
        _remember(self.run.verdicts, command, verdict, limits.REMEMBERED_COMMANDS)

    def retire(self, request: str, decision: Decision | None) -> None:
        brief = decision and decision.model_copy(update=_UNREMEMBERED)
        _remember(self.run.past, request, Past(decision=brief), limits.REMEMBERED_REQUESTS)

    def abandon(self, effort: Effort) -> None:
        """Stops waiting for a job. Whatever it answers later is ignored."""
        if effort.job is not None:
            self.outputs.append(Abandon(effort.job))
            effort.job = effort.doing = None

    def block(self, effort: Effort, reason: str, site: Site | None = None) -> None:
        effort.blocked, effort.trouble, effort.not_before_ms = True, reason, None
        self.log("blocked", "blocked", site, detail=reason)

    def end(self, status: Closed, reason: str | None = None, *, undo: bool = False) -> None:
        """The run closes once its effects in flight have landed and its undos have run."""
        if self.run.ending is None:
            undo |= status == "failed" and bool(
                self.run.manifest and self.run.graph.undo_on_failure
            )
            self.run.ending = Ending(status=status, reason=reason, undo=undo)

    def go(self, frame: Frame, node: str) -> None:
        frame.stack = [] if node == END else [Visit(node=node, since=self.run.step)]

    def drop(self, dropped: Iterable[Site], why: str) -> None:
        """Lets go of visits that will not finish, and answers whoever waits on them."""
        for site in list(dropped):
            visit = site.visit
            self.abandon(visit)
            if visit.intended and visit.doubt is None:
                self.account(site, "not_done", "not done")
            visit.intended = False
            if visit.resolution:
                self.settle(visit.resolution.command, refused(f"It came too late: {why}."))
                visit.resolution = None
            self.withdraw(site, why)

    def withdraw(self, site: Site, why: str) -> None:
        if (request := site.visit.request) is not None:
            for ballot in request.ballots:
                self.settle(ballot.command, refused(f"Request {request.id} is void: {why}."))
            self.retire(request.id, None)
            self.log("request", f"request {request.id} is void: {why}", site)
            site.visit.request, site.visit.reasked = None, True


_UNREMEMBERED = {"comment": None, "edit": None, "answer": None}


def _remember(table: dict[str, Any], key: str, value: Any, limit: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
