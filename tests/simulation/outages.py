"""Troubles that come from Temporal: it gives up on a living worker, or an operator resets a run."""

from temporalio.api.enums.v1 import WorkflowTaskFailedCause

from perdure_protocol.events import Reset
from perdure_protocol.results import Interrupted, LateResult, Report
from perdure_workflows.history.execution import History
from perdure_workflows.runs import late_results

TROUBLES = {"report_late": 5, "reset": 1}
_COMPLETED = "workflow_task_completed_event_attributes"


class Outages:
    def __init__(self, schedule):
        self.schedule, self.rng, self.server = schedule, schedule.rng, schedule.server
        self.rate = self.rng.choice((0, 0, 0.5)) if self.server.writes > 1 else 0
        """The share of effects and undos that are cut off."""
        self.late = []
        """The activities that Temporal has given up on, each with the report that it is owed."""

    def keep(self, activity, report):
        if activity.acts and activity.mark and activity.job.format > 1:
            self.late.append((activity, report))

    async def cut_off(self, activity, worker):
        """An effect or an undo has run, and times out before its report gets through."""
        self.schedule.tell("its worker loses touch in", activity)
        report = await worker.attempt(activity)
        self.schedule.judge.after_attempt(activity, report)
        activity.execution.time_out(activity)
        if report is not None:
            self.keep(activity, report)

    async def report_late(self):
        if not self.late:
            return
        activity, report = entry = self.rng.choice(self.late)
        job, running_ms = activity.job, None
        if self.rng.random() < 0.3:
            result = Interrupted(reason="it lost touch", mark=activity.mark)
            report, running_ms = Report(format=job.format, result=result), 30_000
        elif self.rng.random() < 0.8:  # Or it is sent again.
            self.late.remove(entry)
        report = report.model_copy(update={"riders": [], "options": None})
        late = LateResult(
            job=job.number,
            key=job.place.key,
            before=job.place.state,
            report=report,
            running_ms=running_ms,
        )
        self.schedule.tell(f"late word ({running_ms or report.result.tag}) comes of", activity)
        await late_results.send(self.server.client, None, activity.execution.run_id, late)

    async def reset(self):
        """The history is copied up to some workflow task, and its later signals are sent again."""
        schedule, old = self.schedule, self.schedule.execution
        tasks = [event.event_id for event in old.history if event.HasField(_COMPLETED)]
        if old.arrived or not tasks or old.machine.run.late:  # The judge would not see them.
            return
        task = self.rng.choice(tasks)
        schedule.story.append(f"reset to event {task}")
        for activity in [each for each in schedule.reports if each.wanted]:
            self.keep(activity, schedule.reports.pop(activity))
        if old.open:
            old.close("workflow_execution_terminated")
        new = self.server._begin(old.run_id, old.strategy, [])
        copied = History(old.run_id, self.server.data_converter)
        for event in (kept := old.history[: task - 1]):
            copied.take(event, await copied.decode(event))
        new.history, new.machine, new.format = kept, copied.fold.machine, old.format
        new.arrived, new.timers = [*copied._waiting, Reset()], [*copied.fold.run.segment.timers]
        cause = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
        new._write("workflow_task_failed", cause=cause)
        for event in old.history[task:]:
            if (sent := event.workflow_execution_signaled_event_attributes).signal_name:
                new.signal(sent.signal_name, sent.input.payloads)
        schedule.judge.reset()
