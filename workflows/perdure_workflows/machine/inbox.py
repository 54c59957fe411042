"""Holds a run's messages, and offers each receive node the oldest one that it may take."""

from perdure_protocol import commands, jobs, limits
from perdure_protocol.format1_rules import Rule
from perdure_protocol.position import Location, active_visits, all_visits
from perdure_protocol.run import Message, Run, Verdict
from perdure_protocol.values import StoredValue
from perdure_protocol.waitlists import Published
from perdure_workflows.machine import budget, interrupts, listening, tickets
from perdure_workflows.machine.turn import ACCEPTED, PENDING, Turn, refused


def queue(turn: Turn, command: commands.Send, size: int) -> Verdict:
    run = turn.run
    if run.manifest and not any(spec.kind == "receive" for spec in run.graph.nodes.values()):
        return refused(f"Run {turn.id} takes no messages: its graph has no receive node.")
    # Messages for other nodes must not keep out the one that the run waits for.
    stuck = _is_listening(run) and all(message.takers is not None for message in run.inbox)
    extra = _overflows([size, *(message.size for message in run.inbox)])
    if extra and not (run.inbox and stuck):
        return refused(
            f"The inbox of run {turn.id} is full. Send it again once the run catches up."
        )
    body = StoredValue(value=command.message, address=command.address)
    run.inbox.append(message := Message(id=command.id or "", body=body, size=size))
    if Rule.MESSAGE_DETAILS.applies(run):
        message.by, message.at_ms, message.type = command.by, turn.now_ms, command.type
        message.interrupts = command.interrupt
    turn.log("message", f"message queued{', to interrupt' * message.interrupts}", by=command.by)
    budget.note_message(turn)
    if extra:  # It stays only if this node takes it.
        return PENDING
    return Verdict(
        outcome="accepted", reason=interrupts.caveats(run) if message.interrupts else None
    )


def _accept(turn: Turn, message: str) -> None:
    if turn.run.verdicts.get(message) == PENDING:
        turn.settle(message, ACCEPTED)


def _overflows(sizes: list[int]) -> bool:
    return len(sizes) > limits.INBOX_MESSAGES or sum(sizes) > limits.QUEUED_BYTES


def _is_listening(run: Run) -> bool:
    visits = (loc.visit for loc in active_visits(run.root))
    idle = (visit for visit in visits if not (visit.message or visit.blocked or run.paused))
    return any(run.graph.nodes[visit.node].kind == "receive" for visit in idle)


def offer(turn: Turn, loc: Location) -> jobs.Deliver | jobs.FindKey | None:
    """The next task of a visit to a receive node: a message, its timeout, or none yet."""
    run, visit = turn.run, loc.visit
    if (ticket := tickets.of(run, visit)) is not None:
        ticket.delivering = False
    others = (each.visit for each in all_visits(run.root) if each.visit is not visit)
    claimed = {other.message for other in others} if run.inbox else set()
    undecided = _undecided(run, visit.node) if run.inbox and visit.message is None else set()
    for message in run.inbox:
        if message.takers is None and message.id in undecided:
            return None  # It may yet prove to be for this node, and then comes before the rest.
        fits = message.takers is None or visit.node in message.takers
        if visit.message == message.id or (
            fits and not visit.message and message.id not in claimed
        ):
            visit.message = message.id
            return jobs.Deliver(message=message.body, type=message.type)
    wait_seconds = run.graph.nodes[visit.node].wait_seconds
    if wait_seconds is not None and visit.wake_ms is None:
        visit.wake_ms = turn.now_ms + round(wait_seconds * 1000)
        budget.note_wait(turn, loc, visit.wake_ms)
    due = visit.wake_ms is not None and visit.wake_ms <= turn.now_ms
    if run.graph.nodes[visit.node].keyed:
        return listening.offer(turn, ticket, timed_out=due)
    return jobs.Deliver() if due else None


def _undecided(run: Run, node: str) -> set[str]:
    """The messages that nodes of other types are about to either take or pass on."""
    if not Rule.MESSAGES_WAIT_FOR_TAKERS.applies(run):
        return set()
    specs = run.graph.nodes
    return {
        loc.visit.message
        for loc in active_visits(run.root)
        if loc.visit.message
        and not (loc.visit.blocked or loc.visit.failures or loc.is_failing)
        and specs[loc.visit.node].accepts != specs[node].accepts
    }


def pass_on(turn: Turn, loc: Location, takers: list[str]) -> None:
    """Leaves the visit's message in its place, for the nodes that take it."""
    visit, inbox = loc.visit, turn.run.inbox
    if inbox and inbox[-1].id == visit.message and _overflows([each.size for each in inbox]):
        refuse(turn, loc, f"The inbox of run {turn.id} is full of messages for other nodes.")
    for message in turn.run.inbox:
        if message.id == visit.message:
            # The list only shrinks, so two nodes cannot pass a message back and forth.
            known = takers if message.takers is None else message.takers
            message.takers = [name for name in takers if name in known and name != visit.node]
            waits_for = ", ".join(message.takers[: limits.SUMMARY_PATHS]) or "another node"
            turn.log("message", f"message waits for {waits_for}", loc, by=message.by)
            _accept(turn, message.id)
    visit.message = None
    visit.attempts -= 1


def refuse(turn: Turn, loc: Location, reason: str) -> None:
    run, visit = turn.run, loc.visit
    # A job of format 1 tries only its own node. If an upgrade is on its way, offer it again then.
    if max(run.newest_format, turn.upgrade) == run.format:
        if any(each.interrupts and each.id == visit.message for each in run.inbox):
            reason += " What it has interrupted stays interrupted."
        turn.log("command", "refused as invalid", loc, detail=reason)
        turn.settle(visit.message or "", refused(reason))
        run.inbox = [message for message in run.inbox if message.id != visit.message]
    visit.message = None


def consume(turn: Turn, loc: Location, event: Published | None) -> None:
    if loc.visit.message:
        _accept(turn, loc.visit.message)
        turn.run.inbox = [each for each in turn.run.inbox if each.id != loc.visit.message]
    if loc.visit.message or listening.consume(turn, loc, event):
        for each in loc.outwards():
            each.frame.steps = each.frame.short_waits = 0


def forget_takers(run: Run) -> None:
    """Under another manifest, other nodes may take a message."""
    for message in run.inbox:
        message.interrupts &= message.takers is None  # Or it would stop a turn that it had let be.
        message.takers = None
