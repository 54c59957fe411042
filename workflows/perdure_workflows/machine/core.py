"""The machine's entry point: `Machine.handle` takes one event and returns its outputs."""

from perdure_protocol import limits
from perdure_protocol.events import (
    Event,
    JobEnded,
    Notified,
    ReportedLate,
    Reset,
    Signaled,
    Started,
    TimerFired,
)
from perdure_protocol.jobs import Bind, Migrate
from perdure_protocol.outbox import ChildEnds, Offer
from perdure_protocol.records import deeper_than, digest
from perdure_protocol.run import Run
from perdure_protocol.values import StoredValue
from perdure_workflows.machine import (
    approvals,
    children,
    dispatch,
    late_results,
    on_command,
    on_result,
    summary,
    takeover,
    tickets,
)
from perdure_workflows.machine.outputs import Continue, Output, SetTimer
from perdure_workflows.machine.status import alarms
from perdure_workflows.machine.turn import Turn


class Machine:
    """Runs one segment of one run. The same events always give the same outputs.

    It changes `run` in place, to save a copy per event, but never an event, so those can be reused.
    """

    def __init__(self, run_id: str, run: Run | None = None, *, silent: bool = False) -> None:
        self.id, self._silent = run_id, silent
        self.run = run or Run()
        self.continued = False

    def handle(self, event: Event) -> list[Output]:
        if self.continued or (self.run.closed and not isinstance(event, Signaled | ReportedLate)):
            return []
        turn = Turn(self.id, self.run, event.at_ms, event.upgrade, silent=self._silent)
        match event:
            case Started():
                _start(turn, event)
                _note_opening(turn)
            case Signaled():
                on_command.handle(turn, event)
            case ReportedLate():
                late_results.receive(turn, event.late)
            case Notified():
                _take_notice(turn, event.notice.news)
            case Reset():
                if max(self.run.newest_format, event.upgrade) == 1:  # Format 1 takes no notice.
                    return []
                takeover.reset(turn)
            case JobEnded():
                if not on_result.handle(turn, event):
                    return []
            case TimerFired():
                _tick(turn)
        run = self.run = turn.run
        late_results.settle(turn)
        self.continued = any(isinstance(output, Continue) for output in turn.outputs)
        if not (self.continued or run.closed):
            if event.upgrade > run.newest_format:
                _begin_upgrade(turn, event.upgrade)
            run.segment.events += 1
            run.segment.size += min(event.size, limits.EVENT_BYTES)
            dispatch.advance(turn)
            while turn.due:
                while turn.due:
                    on_result.take_rider(turn, *turn.due.pop(0))
                dispatch.advance(turn)
            if not turn.silent:
                _set_timer(turn)
                summary.publish(turn)
        return turn.outputs


def _start(turn: Turn, event: Started) -> None:
    opening = event.opening
    run = turn.run = turn.run if opening.run is None else opening.run.clone()
    run.format = max(1, opening.format)
    if opening.run is not None:
        turn.outputs += opening.log
        return
    run.pinned, run.budget, run.subject = opening.pinned, opening.budget, opening.subject
    run.parent, run.given_labels = opening.parent, opening.labels
    if opening.ticket is not None:
        tickets.take(turn, opening.ticket.model_copy(deep=True))
        run.exclusive = opening.ticket.key, opening.ticket.waitlist
    if event.problem:
        turn.end("failed", event.problem)
    elif event.size > limits.PAYLOAD_BYTES or deeper_than(event.input, limits.JSON_DEPTH):
        limit = f"{limits.PAYLOAD_BYTES // limits.MB} MB, nested at most {limits.JSON_DEPTH} deep"
        turn.end("failed", f"An input that does not go through the store holds at most {limit}.")
    else:
        run.origin = opening.origin or digest(event.input)
        by_name = opening.format > 1 and opening.versions is None
        run.written = run.origin if by_name else opening.written
        given = StoredValue(value=event.input, address=opening.address)
        run.bind = Bind(input=given, versions=opening.versions, final=opening.final)


def _note_opening(turn: Turn) -> None:
    run = turn.run
    reopens = run.rollback is not None and run.rollback.reopens
    if reopens or not run.opened_ms:
        run.opened_ms, run.reopened = turn.now_ms, reopens


def _take_notice(turn: Turn, news: Offer | ChildEnds) -> None:
    if isinstance(news, Offer):
        tickets.on_offer(turn, news)
    else:
        children.on_ending(turn, news)


def _begin_upgrade(turn: Turn, format: int) -> None:
    turn.run.segment.upgrade = format
    if turn.run.probe:  # Do not wait for a parked job, which may take days.
        turn.abandon(turn.run.run_task)


def _tick(turn: Turn) -> None:
    run = turn.run
    run.segment.timers = sorted(run.segment.timers)[1:]
    for loc, request in [] if run.ending else approvals.open_requests(run):
        if approvals.tick(turn, loc, request) and run.run_task.doing == Migrate.tag:
            turn.abandon(run.run_task)


def _set_timer(turn: Turn) -> None:
    """Sets a timer for the next alarm. Timers are never canceled: a needless one has no effect."""
    timers = turn.run.segment.timers
    due = None if turn.run.closed else min(alarms(turn.run, turn.now_ms), default=None)
    if due is not None and (not timers or due < min(timers)):
        timers.append(due)
        turn.outputs.append(SetTimer(max(1, due - turn.now_ms)))
