"""A waitlist's rules. They do no I/O, so a client can work out its state with no worker."""

from collections.abc import Iterable, Iterator

from perdure_protocol import limits
from perdure_protocol.waitlists import (
    TURN,
    Add,
    Drop,
    Enter,
    Kept,
    Leave,
    Linger,
    Signal,
    Waiter,
    Waitlist,
)

_TAKERS_KEPT = 4  # Past that, an event forgets the takers for which no run waits now.


def advance(waitlist: Waitlist, signals: Iterable[Signal], now_ms: int) -> None:
    """Takes the signals of one workflow task, and hands out what is free.

    An event that was published in time goes to a run that waits, however late this task is.
    """
    _forget(waitlist, now_ms)
    old = set(waitlist.events)
    for signal in signals:
        _take(waitlist, signal, now_ms)
    if waitlist.exclusive:
        _hand_out_turn(waitlist, now_ms)
    else:
        _hand_out_events(waitlist, old)
    _forget(waitlist, now_ms)


def alarm(waitlist: Waitlist, now_ms: int) -> int | None:
    """When it must next wake with no signal."""
    if not waitlist.waiters:
        kept = (each.until_ms for each in waitlist.events.values())
        return max([*kept, *waitlist.taken.values(), *waitlist.lingering.values()], default=None)
    if not waitlist.exclusive or holder(waitlist):
        return None
    return max(now_ms, _turn_passes_ms(waitlist))


def known_until(waitlist: Waitlist, event: str) -> int | None:
    """Until when an event of that id would be a duplicate. None if it would be new."""
    return kept.until_ms if (kept := waitlist.events.get(event)) else waitlist.taken.get(event)


def is_idle(waitlist: Waitlist, now_ms: int) -> bool:
    return not waitlist.waiters and (alarm(waitlist, now_ms) or 0) <= now_ms


def holder(waitlist: Waitlist) -> Waiter | None:
    return next((each for each in waitlist.waiters.values() if each.holds == TURN), None)


def next_in_line(waitlist: Waitlist) -> Waiter:
    return min(waitlist.waiters.values(), key=lambda waiter: waiter.started_ns)


def _take(waitlist: Waitlist, signal: Signal, now_ms: int) -> None:
    match signal:
        case Add() if known_until(waitlist, signal.event) is None:
            waitlist.events[signal.event] = Kept(until_ms=signal.until_ms)
        case Add() if kept := waitlist.events.get(signal.event):  # It may have outlasted its time.
            kept.until_ms = max(kept.until_ms, signal.until_ms)
        case Drop():
            _retire(waitlist, signal.event)
        case Enter():
            _enter(waitlist, signal, now_ms)
        case Leave():
            _leave(waitlist, signal, now_ms)
        case Linger():
            waitlist.lingering[signal.job] = now_ms + signal.ms


def _enter(waitlist: Waitlist, signal: Enter, now_ms: int) -> None:
    waitlist.exclusive, ready_ms = signal.exclusive, now_ms + limits.SETTLE_MS
    new = Waiter(run=signal.run, started_ns=signal.started_ns, entry=-1, ready_ms=ready_ms)
    waiter = waitlist.waiters.setdefault(signal.ticket, new)
    waiter.entered_ms = waiter.entered_ms or now_ms
    waiter.ready_ms = 0 if signal.skip_settling else waiter.ready_ms
    if signal.entry <= waiter.entry:
        return
    waiter.entry, waiter.chain, waiter.taker = signal.entry, signal.chain, signal.taker
    for kept in waitlist.events.values() if signal.retry else ():
        if signal.taker in kept.passed_by:
            kept.passed_by.remove(signal.taker)
    if signal.passed is not None and signal.passed == waiter.holds:
        _pass(waitlist, waitlist.events[signal.passed], waiter)
    waiter.away = signal.away
    if waiter.away:
        waiter.holds = None
    elif waiter.holds is not None:
        _offer(waitlist, waiter, waiter.holds)


def _pass(waitlist: Waitlist, kept: Kept, waiter: Waiter) -> None:
    if len(kept.passed_by) >= _TAKERS_KEPT:
        waiting = {each.taker for each in waitlist.waiters.values()}
        kept.passed_by = [taker for taker in kept.passed_by if taker in waiting]
    kept.passed_by.append(waiter.taker)
    waiter.holds = None


def _leave(waitlist: Waitlist, signal: Leave, now_ms: int) -> None:
    waiter = waitlist.waiters.get(signal.ticket)
    if signal.entry is not None and (waiter is None or waiter.entry != signal.entry):
        return
    waitlist.waiters.pop(signal.ticket, None)
    if signal.took is not None:
        _retire(waitlist, signal.took)
    for job, ms in signal.busy.items():
        waitlist.lingering.setdefault(job, now_ms + ms)  # What the job has said itself comes first.


def _retire(waitlist: Waitlist, event: str) -> None:
    if (kept := waitlist.events.pop(event, None)) is not None:
        waitlist.taken[event] = kept.until_ms
    for waiter in (each for each in waitlist.waiters.values() if each.holds == event):
        waiter.holds = None


def _forget(waitlist: Waitlist, now_ms: int) -> None:
    """An event outlasts its time while a run that waited in that time may still take it."""
    held, since = {waiter.holds for waiter in waitlist.waiters.values()}, dict[str, int]()
    for waiter in waitlist.waiters.values():
        since.setdefault(waiter.taker, waiter.entered_ms)

    def is_awaited(kept: Kept) -> bool:
        return any(
            ms < kept.until_ms and taker not in kept.passed_by for taker, ms in since.items()
        )

    waitlist.events = {
        event: kept
        for event, kept in waitlist.events.items()
        if kept.until_ms > now_ms or event in held or is_awaited(kept)
    }
    waitlist.taken = {e: end for e, end in waitlist.taken.items() if end > now_ms}


def _offer(waitlist: Waitlist, waiter: Waiter, what: str) -> None:
    waitlist.offers += 1
    waiter.holds, waiter.offer = what, waitlist.offers


def _hand_out_events(waitlist: Waitlist, old: set[str]) -> None:
    """An `old` event may have outlasted its time. It is then not for those who came after that."""
    held = {waiter.holds for waiter in waitlist.waiters.values()}

    def free_for(taker: str) -> Iterator[tuple[str, int]]:
        events = waitlist.events.items()
        return ((e, k.until_ms) for e, k in events if e not in held and taker not in k.passed_by)

    free = {waiter.taker: free_for(waiter.taker) for waiter in waitlist.waiters.values()}
    for waiter in waitlist.waiters.values():
        in_time = (e for e, ms in free[waiter.taker] if waiter.entered_ms < ms or e not in old)
        if not (waiter.holds or waiter.away) and (event := next(in_time, None)):
            held.add(event)
            _offer(waitlist, waiter, event)


def _hand_out_turn(waitlist: Waitlist, now_ms: int) -> None:
    if waitlist.waiters and not holder(waitlist) and _turn_passes_ms(waitlist) <= now_ms:
        _offer(waitlist, next_in_line(waitlist), TURN)
        waitlist.lingering = {}


def _turn_passes_ms(waitlist: Waitlist) -> int:
    return max([next_in_line(waitlist).ready_ms, *waitlist.lingering.values()])
