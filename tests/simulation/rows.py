"""What is promised of local nodes in a row, judged by the calls that the world counted.

It reads no heartbeat: what a checkpoint must hold follows from `checkpoint_every` alone.
"""

from perdure_protocol.events import JobEnded
from perdure_protocol.run import Entry
from perdure_workflows.machine.outputs import Abandon, Schedule


class Rows:
    def __init__(self, shape, world):
        self.shape, self.world, self.judged = shape, world, 0
        self.unanswered = {}
        """The calls that each job has made, by its number."""
        self.saved = []
        """The calls that must not be made again."""
        self.rescues = 0
        """How often a worker was lost after a checkpoint."""

    def saw(self, event, outputs):
        if isinstance(event, JobEnded) and (calls := self.unanswered.pop(event.job, None)):
            if event.lost:  # The last call had begun, so each checkpoint before it was made.
                calls = calls[: len(calls) - 1 - (len(calls) - 1) % self._spacing(calls)]
                self.rescues += bool(calls)
            self.saved += [call for call in calls if call.returned]
        for output in outputs:
            if isinstance(output, Abandon):
                self.unanswered.pop(output.job, None)
            elif isinstance(output, Schedule):  # An import counts on from its export.
                self.unanswered.pop(output.job.number, None)
            elif isinstance(output, Entry) and output.summary.startswith("rolled back"):
                self.saved = []

    def after_attempt(self, job, *, stale):
        calls, self.judged = self.world.local_calls[self.judged :], len(self.world.local_calls)
        if calls and stale:
            assert len(calls) <= self._spacing(calls), f"stale job {job.number} passed a checkpoint"
        elif calls:
            again = [call for call in calls if call in self.saved]
            assert not again, f"promise 1: job {job.number} ran saved local nodes again: {again}"
            self.unanswered[job.number] = calls

    def _spacing(self, calls):
        return self.shape.parts[calls[0].part].checkpoint_every
