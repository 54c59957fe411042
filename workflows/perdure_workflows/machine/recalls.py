"""Takes back the jobs that lie in other queues, once their work is no longer to start.

Such a job may wait for hours. It would hold up a cancel, a migration or an error edge, and then
still act. An errand first asks Temporal which of them no worker has taken.
"""

from perdure_protocol.outbox import FindUnstarted
from perdure_protocol.position import all_visits
from perdure_workflows.machine.outputs import Recall
from perdure_workflows.machine.turn import Turn


def ask(turn: Turn) -> None:
    run = turn.run
    halted = run.ending or run.paused or run.rollback or run.outdated
    # An effect in doubt must be settled even in a block that has failed.
    visits = (
        loc.visit
        for loc in all_visits(run.root)
        if loc.visit.queue and (halted or (loc.is_failing and loc.visit.doubt is None))
    )
    undos = (undo for undo in run.undos[:1] if undo.canceled or run.outdated)
    queued = [each for each in (*visits, *undos) if each.queue and each.job and not each.recalled]
    for progress in queued:
        progress.recalled = True
    if queued:
        turn.send(FindUnstarted())


def take_back(turn: Turn, unstarted: list[int]) -> None:
    asked = [each.job for each in turn.run.all_progress() if each.recalled]
    turn.outputs += [Recall(job) for job in unstarted if job in asked]
