"""The errors for starting a run with a taken id, and for `Run.result` on an incomplete run."""

from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_workflows.runs.views import Status


class RunExists(InvalidValue):
    """Another run already has this id."""


class RunStopped(PerdureError):
    """The run did not complete. `status` says where it stopped, and `reason` why."""

    def __init__(self, status: Status) -> None:
        super().__init__(f"Run {status.id} is {status.status}: {status.reason}")
        self.status = status
        self.reason = status.reason


class RunBlocked(RunStopped):
    """The run is still open, and goes on once the cause is fixed."""


class RunRejected(RunStopped):
    """A request was rejected or expired, and no edge takes that outcome."""


class RunFailed(RunStopped):
    """A node raised `Fail`, or the input was not valid."""


class RunCanceled(RunStopped):
    """Someone canceled the run."""


BY_STATUS: dict[str, type[RunStopped]] = {
    "blocked": RunBlocked,
    "rejected": RunRejected,
    "failed": RunFailed,
    "canceled": RunCanceled,
}
