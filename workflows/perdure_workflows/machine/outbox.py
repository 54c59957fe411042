"""Sends a run's errands to other workflows, in order, by one job at a time."""

from perdure_protocol import jobs, limits, results
from perdure_protocol.outbox import FindUnstarted
from perdure_protocol.position import all_visits
from perdure_workflows.machine.outputs import Recall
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
    del outbox.errands[: outbox.sending]
    run.outbox = outbox if outbox.errands else None
    if isinstance(result, results.Unstarted):
        asked = [each.job for each in run.all_progress() if each.recalled]
        turn.outputs += [Recall(job) for job in result.jobs if job in asked]


def recall_queued(turn: Turn) -> None:
    """Takes back the jobs that lie in other queues, if the run is to start nothing for now.

    Such a job may wait for hours. It would hold up a cancel or a migration, and then still act.
    """
    run = turn.run
    if not (run.ending or run.paused or run.rollback or run.outdated):
        return
    undos = (undo for undo in run.undos[:1] if undo.canceled or run.outdated)
    stopped = [*(loc.visit for loc in all_visits(run.root)), *undos]
    queued = [each for each in stopped if each.queue and each.job and not each.recalled]
    for progress in queued:
        progress.recalled = True
    if queued:
        turn.send(FindUnstarted())
