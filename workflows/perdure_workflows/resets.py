"""Tells a run's workflow that Temporal has reset it, before it sees anything else of that task.

The only sign that the SDK gives is a new random seed. It applies that after the task's signals, and
a reset sends old signals again. So this runner puts a signal of its own in front of them.
"""

import uuid

from temporalio.bridge.proto.workflow_activation import (
    SignalWorkflow,
    WorkflowActivation,
    WorkflowActivationJob,
)
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.worker import (
    UnsandboxedWorkflowRunner,
    WorkflowInstance,
    WorkflowInstanceDetails,
    WorkflowRunner,
)

SIGNAL = f"perdure.reset-{uuid.uuid4()}"
"""It never leaves this process, and no sender can guess it."""


class NoticesResets:
    """The base of the workflows that get `SIGNAL`."""


class ResetRunner(UnsandboxedWorkflowRunner):
    """Use it as a worker's `unsandboxed_workflow_runner`. `inner` is the one that it replaces."""

    def __init__(self, inner: WorkflowRunner | None = None) -> None:
        self._inner = inner or UnsandboxedWorkflowRunner()

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = self._inner.create_instance(det)
        activate = instance.activate

        def reset_first(act: WorkflowActivation) -> WorkflowActivationCompletion:
            if any(job.HasField("update_random_seed") for job in act.jobs):
                signal = SignalWorkflow(signal_name=SIGNAL)
                act.jobs.insert(0, WorkflowActivationJob(signal_workflow=signal))
            return activate(act)

        if issubclass(det.defn.cls, NoticesResets):
            instance.activate = reset_first  # type: ignore[method-assign]
        return instance
