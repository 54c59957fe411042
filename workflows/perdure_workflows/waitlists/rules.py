"""A waitlist's rules. They do no I/O, so a client can work out its state with no worker."""

from collections.abc import Iterable

from perdure_protocol import limits
from perdure_protocol.waitlists import (
    TURN,
    Add,
    Drop,
    Enter,
    Leave,
    Linger,
    Signal,
    Waiter,
    Waitlist,
)


def advance(waitlist: Waitlist, signals: Iterable[Signal], now_ms: int) -> None:
    """Takes the signals of one workflow task, and hands out what is free."""
    for signal in signals:
        _take(waitlist, signal, now_ms)
        # An event that was published in time goes to a run that waits, however late this task is.
        _hand_out_events(waitlist, signal.at_ms if isinstance(signal, Add) else now_ms)
    _forget(waitlist, now_ms)
    _hand_out_turn(waitlist, now_ms)


def alarm(waitlist: Waitlist, now_ms: int) -> int | None:
    """When it must next wake with no signal."""
    if not waitlist.waiters:
        ends = (waitlist.events, waitlist.taken, waitlist.lingering)
        return max((time for each in ends for time in each.values()), default=None)
    if not waitlist.exclusive or holder(waitlist):
        return None
    return max(now_ms, _turn_passes_ms(waitlist))


def is_idle(waitlist: Waitlist, now_ms: int) -> bool:
    return not waitlist.waiters and (alarm(waitlist, now_ms) or 0) <= now_ms


def holder(waitlist: Waitlist) -> Waiter | None:
    return next((each for each in waitlist.waiters.values() if each.holds == TURN), None)


def next_in_line(waitlist: Waitlist) -> Waiter:
    return min(waitlist.waiters.values(), key=lambda waiter: waiter.started_ns)


def _take(waitlist: Waitlist, signal: Signal, now_ms: int) -> None:
    match signal:
        case Add():
            _forget(waitlist, signal.at_ms)
            if signal.event not in waitlist.taken:
                waitlist.events.setdefault(signal.event, signal.until_ms)
        case Drop():
            _retire(waitlist, signal.event)
        case Enter():
            _enter(waitlist, signal, now_ms)
        case Leave():
            _leave(waitlist, signal, now_ms)
        case Linger():
            waitlist.lingering[signal.job] = now_ms + signal.ms


def _enter(waitlist: Waitlist, signal: Enter, now_ms: int) -> None:
    waitlist.exclusive = signal.exclusive
    new = Waiter(run=signal.run, started_ns=signal.started_ns, ready_ms=now_ms + limits.SETTLE_MS)
    waiter = waitlist.waiters.setdefault(signal.ticket, new)
    waiter.ready_ms = 0 if signal.prompt else waiter.ready_ms
    waiter.passed = list(dict.fromkeys([*waiter.passed, *signal.passed]))
    if waiter.holds in waiter.passed:
        waiter.holds = None
    waiter.offer += waiter.holds is not None


def _leave(waitlist: Waitlist, signal: Leave, now_ms: int) -> None:
    waiter = waitlist.waiters.get(signal.ticket)
    if signal.offer is not None and (waiter is None or waiter.offer != signal.offer):
        return
    waitlist.waiters.pop(signal.ticket, None)
    if signal.took is not None:
        _retire(waitlist, signal.took)
    for job, ms in signal.busy.items():
        waitlist.lingering.setdefault(job, now_ms + ms)  # What the job has said itself comes first.


def _retire(waitlist: Waitlist, event: str) -> None:
    if (until_ms := waitlist.events.pop(event, None)) is not None:
        waitlist.taken[event] = until_ms
    for waiter in waitlist.waiters.values():
        waiter.holds = None if waiter.holds == event else waiter.holds


def _forget(waitlist: Waitlist, now_ms: int) -> None:
    """An event that a run has been offered is kept until that run answers."""
    held = {waiter.holds for waiter in waitlist.waiters.values()}
    waitlist.events = {e: end for e, end in waitlist.events.items() if end > now_ms or e in held}
    waitlist.taken = {e: end for e, end in waitlist.taken.items() if end > now_ms}


def _hand_out_events(waitlist: Waitlist, now_ms: int) -> None:
    held = {waiter.holds for waiter in waitlist.waiters.values()}
    free = [e for e, end in waitlist.events.items() if end > now_ms and e not in held]
    for waiter in waitlist.waiters.values():
        if free and waiter.holds is None:
            passed = set(waiter.passed)
            if event := next((each for each in free if each not in passed), None):
                free.remove(event)
                waiter.holds, waiter.offer = event, waiter.offer + 1


def _hand_out_turn(waitlist: Waitlist, now_ms: int) -> None:
    free = waitlist.exclusive and waitlist.waiters and not holder(waitlist)
    if free and _turn_passes_ms(waitlist) <= now_ms:
        waiter = next_in_line(waitlist)
        waiter.holds, waiter.offer, waitlist.lingering = TURN, waiter.offer + 1, {}


def _turn_passes_ms(waitlist: Waitlist) -> int:
    return max([next_in_line(waitlist).ready_ms, *waitlist.lingering.values()])
