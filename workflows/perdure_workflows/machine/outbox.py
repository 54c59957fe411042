"""Sends a run's errands to other workflows, in order, by one job at a time."""

from perdure_protocol import jobs, limits, results
from perdure_workflows.machine import recalls
from perdure_workflows.machine.scheduling import ready, schedule
from perdure_workflows.machine.turn import Turn


def flush(turn: Turn) -> None:
    run, outbox = turn.run, turn.run.outbox
    # A job in flight would not survive a continue-as-new.
    if outbox and ready(turn, outbox) and run.run_task.doing != jobs.ContinueAsNew.tag:
        errands = outbox.errands[: limits.CONCURRENCY]
        outbox.sending = len(errands)
        schedule(turn, outbox, jobs.RunErrands(errands=errands))


def sent(turn: Turn, result: results.Result) -> None:
    run, outbox = turn.run, turn.run.outbox
    assert outbox is not None
    outbox.start_afresh()
    if isinstance(result, results.NotYet):
        outbox.put_off, outbox.after_child = outbox.put_off + 1, result.child
        outbox.not_before_ms = turn.now_ms + min(
            500 * 2 ** min(outbox.put_off, 20), limits.LONGEST_LOOK_MS
        )
        outbox.trouble = f"It keeps its turn until its child, run {result.child}, has stopped."
        return
    outbox.put_off, outbox.after_child = 0, None
    del outbox.errands[: outbox.sending]
    run.outbox = outbox if outbox.errands else None
    if isinstance(result, results.Unstarted):
        recalls.take_back(turn, result.jobs)
