"""Waits out a model's outage. The run is blocked, and yet is tried again at a slow pace.

It stays blocked during each try, so that an alert does not flap and a list does not lose it.
"""

from perdure_protocol import limits
from perdure_protocol.decisions import time_text
from perdure_protocol.position import Location, NodeError, Outage
from perdure_protocol.results import Faulted
from perdure_workflows.machine.turn import Turn


def begin(turn: Turn, loc: Location, fault: Faulted) -> None:
    visit, until_ms = loc.visit, turn.now_ms + round((fault.outage_seconds or 0) * 1000)
    turn.block(visit, "failed", _reason(turn, loc, fault.error, until_ms), loc, fault.error)
    visit.failures = visit.delays = 0  # Once the model is back, the node has all its retries.
    visit.outage = Outage(since_ms=turn.now_ms, until_ms=until_ms)
    _wait(turn, loc, visit.outage, fault)


def go_on(turn: Turn, loc: Location, outage: Outage, fault: Faulted) -> None:
    """Handles a slow try that found the model still down."""
    error = fault.error
    turn.log("try", f"its model is still down ({error.type})", loc, detail=error.message)
    if turn.now_ms < outage.until_ms:
        loc.visit.blocked, loc.visit.stalls = True, 0
        loc.visit.trouble = _reason(turn, loc, error, outage.until_ms)
        _wait(turn, loc, outage, fault)
        return
    reason = (
        f"{turn.name(loc.visit, loc)} failed: {str(error).rstrip('.')}. Its model has been down "
        f"since {time_text(outage.since_ms)}, and the run has stopped trying. Once the model is "
        f"back, run `perdure resume {turn.id}`."
    )
    turn.block(loc.visit, "failed", reason, loc, error)


def _wait(turn: Turn, loc: Location, outage: Outage, fault: Faulted) -> None:
    """Each visit takes its own share of the wait, so that many runs do not all try at once."""
    wait_ms = max(limits.SHORTEST_OUTAGE_WAIT_MS, (turn.now_ms - outage.since_ms) // 4)
    percent = 50 + int(loc.visit.key or "0", 16) % 51
    wait_ms = min(wait_ms, limits.LONGEST_OUTAGE_WAIT_MS) * percent // 100
    asked_ms = round(fault.asked_seconds * 1000)
    loc.visit.not_before_ms = min(turn.now_ms + max(wait_ms, asked_ms), outage.until_ms)


def _reason(turn: Turn, loc: Location, error: NodeError, until_ms: int) -> str:
    return (
        f"{turn.name(loc.visit, loc)} failed: {str(error).rstrip('.')}. The run tries again by "
        f"itself, with up to {limits.LONGEST_OUTAGE_WAIT_MS // 60_000} minutes between tries, "
        f"until {time_text(until_ms)}. To try now, run `perdure resume {turn.id}`."
    )
