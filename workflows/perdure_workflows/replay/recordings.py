"""Makes a run's recording from its history."""

from collections.abc import Iterator
from contextlib import suppress

from perdure_protocol import jobs, results
from perdure_protocol.errors import Unavailable
from perdure_protocol.events import Event, JobEnded, ReportedLate, Started
from perdure_protocol.jobs import Job, Place
from perdure_protocol.manifest import START, Manifest, parent
from perdure_protocol.position import all_visits
from perdure_protocol.recording import SCHEMA_VERSION, RecordedChild, RecordedJob, Recording
from perdure_protocol.results import Report
from perdure_protocol.run import Entry
from perdure_protocol.values import Handle, StoredValue, refs_in, split_ref
from perdure_workflows.history.timeline import Timeline
from perdure_workflows.machine.core import Machine
from perdure_workflows.machine.outputs import Output, Restart, Rode, Schedule
from perdure_workflows.runs.reading import RunView

# These tasks call a hook or nothing of the user's, and these results say nothing of the code.
_UNRECORDED_TASKS = jobs.Undo | jobs.Notify | jobs.Call
_UNRECORDED_RESULTS = (
    results.Interrupted | results.Outdated | results.HandedBack | results.Stalled | results.Recalled
)


async def recording_of(view: RunView) -> Recording:
    """Raises Unavailable if a part of the run's past is gone."""
    view.require_whole()
    timeline, collector = view.timeline, _Collector(view.journal.run_id)
    for fold in reversed([fold async for fold in timeline.segments()]):
        collector.read(fold.events)
    recording = Recording(
        schema_version=SCHEMA_VERSION,
        format=view.run.format,
        id=view.journal.run_id,
        strategy=view.journal.history.strategy,
        subject=view.run.subject,
        manifests=collector.manifests,
        jobs=_with_retries_marked(collector.jobs),
    )
    for job in recording.jobs:
        await _complete(recording, job, timeline)
    return recording


class _Collector:
    """Runs the machine over a run's events once more, and pairs each job with its result."""

    def __init__(self, run_id: str) -> None:
        self.jobs: list[RecordedJob] = []
        self.manifests: dict[str, Manifest] = {}
        self._machine = Machine(run_id)
        self._open: dict[int, RecordedJob] = {}
        """By number, the jobs that have no result yet."""
        self._step_ms: dict[int, int] = {}

    def read(self, segment: list[Event]) -> None:
        self._machine, first = Machine(self._machine.id), len(self.jobs)
        for event in segment:
            outputs = self._machine.handle(event)
            if any(isinstance(output, Restart) for output in outputs):
                del self.jobs[first:]  # A reset had copied them from the segment before.
            self.jobs += self._ended(event, outputs)
            for output in outputs:
                if isinstance(output, Schedule):
                    self._note(output.job)

    def _ended(self, event: Event, outputs: list[Output]) -> Iterator[RecordedJob]:
        entries = [output for output in outputs if isinstance(output, Entry)]
        self._step_ms |= {e.step: e.at_ms for e in entries if e.step not in self._step_ms}
        steps = [entry for entry in entries if entry.kind == "step" and entry.path]
        rides = [output for output in outputs if isinstance(output, Rode)]
        own = steps[: len(steps) - len(rides)]  # Each rider makes one step, after any other.
        step = steps[0].step - (not own) if steps else self._machine.run.step
        number, report = _report_in(event)
        job = self._open.get(number)
        if job and report and (isinstance(event, JobEnded) or (own and own[0].path == job.path)):
            own = [entry for entry in own[1:] if entry.path != job.path]  # A `recheck` adds one.
            if not isinstance(report.result, results.Interrupted):  # Or it may yet report late.
                del self._open[number]
            if not isinstance(report.result, _UNRECORDED_RESULTS):
                yield self._with_report(job, report, step)
        for entry in own:
            place = Place(node=entry.node or "", path=entry.path, key="", state=Handle())
            yield self._recorded(jobs.RunEffect(), place, event.at_ms, step=entry.step)
        for ride, entry in zip(rides, steps[len(steps) - len(rides) :], strict=True):
            recorded = self._recorded(ride.task, ride.place, event.at_ms, step=entry.step)
            yield recorded.model_copy(update={"result": ride.rider.result})

    def _with_report(self, job: RecordedJob, report: Report, step: int) -> RecordedJob:
        job.step, job.result, job.prompt = step, report.result, report.prompt
        usage, task = report.usage, job.task
        job.asked_a_model = bool(usage.requests or usage.tokens or usage.cost)
        if isinstance(report.result, results.Bound):
            job.graph = self._graph()
        if isinstance(task, jobs.Deliver) and (event := report.event):
            job.task = jobs.Deliver(message=StoredValue(value=event.message), type=event.type)
        return job

    def _note(self, job: Job) -> None:
        task, place = job.task, job.place
        self._open.pop(job.number, None)  # A run that is taken over may use a number again.
        if isinstance(task, jobs.Bind):
            place = Place(node=START, key="", state=Handle())
        elif place is None or isinstance(task, _UNRECORDED_TASKS):
            return
        assert isinstance(task, jobs.NodeTask | jobs.Bind)
        # The machine goes on to change some of the records that a job shares with the run.
        recorded = self._recorded(task.model_copy(deep=True), place, job.now_ms)
        if isinstance(task, jobs.ApplyDecision | jobs.Deliver):
            recorded.waited_ms = self._waited_ms(job)
        self._open[job.number] = recorded

    def _recorded(
        self, task: jobs.NodeTask | jobs.Bind, place: Place, now_ms: int, *, step: int = 0
    ) -> RecordedJob:
        format, graph = self._machine.run.format, self._graph()
        return RecordedJob(
            step=step,
            graph=graph,
            format=format,
            task=task,
            place=place,
            result=None,
            now_ms=now_ms,
        )

    def _graph(self) -> str:
        if (manifest := self._machine.run.manifest) is None:
            return ""
        self.manifests[manifest.options] = manifest
        return manifest.options

    def _waited_ms(self, job: Job) -> int | None:
        run = self._machine.run
        visit = next((e.visit for e in all_visits(run.root) if e.visit.job == job.number), None)
        if visit and visit.request and isinstance(job.task, jobs.ApplyDecision):
            return job.task.decision.at_ms - visit.request.opened_ms
        came_ms = next((e.at_ms for e in run.inbox if visit and e.id == visit.message), None)
        if isinstance(job.task, jobs.Deliver) and job.task.event:
            came_ms = job.now_ms
        since_ms = self._step_ms.get(visit.since) if visit else None
        return None if came_ms is None or since_ms is None else came_ms - since_ms


def _report_in(event: Event) -> tuple[int, Report | None]:
    if isinstance(event, ReportedLate):
        return event.late.job, event.late.report
    return (event.job, event.report) if isinstance(event, JobEnded) else (0, None)


def _with_retries_marked(recorded: list[RecordedJob]) -> list[RecordedJob]:
    later: set[str] = set()
    for job in reversed(recorded):
        job.retried = isinstance(job.result, results.Faulted) and job.place.key in later
        later.add(job.place.key)
    return recorded


async def _complete(recording: Recording, job: RecordedJob, timeline: Timeline) -> None:
    """Adds to the recording what the job only names."""
    task = job.task
    for ref in refs_in([job.place, task, job.result]):
        while ref and ref not in recording.changes:
            change = recording.changes[ref] = await timeline.change(ref)
            ref = split_ref(change.base or "")[0]
    if isinstance(task, jobs.Bind):
        task.input = StoredValue(value=await timeline.open(task.input))
    if isinstance(task, jobs.Deliver) and task.message:
        task.message = StoredValue(value=await timeline.open(task.message))
    for part, address in job.prompt.addresses.items() if job.prompt else ():
        # Each request of an agent repeats the conversation, which its state has already.
        repeats = recording.manifests[job.graph].is_agent(parent(job.place.node))
        if address not in recording.prompts and not (part == "messages" and repeats):
            recording.prompts[address] = await timeline.open(StoredValue(address=address))
    if isinstance(task, jobs.RunEffect) and task.child and task.child not in recording.children:
        with suppress(Unavailable):
            if child := await _child(timeline, task.child):
                recording.children[task.child] = child


async def _child(parent: Timeline, run_id: str) -> RecordedChild | None:
    if (timeline := await parent.of_run(run_id)) is None:
        return None
    run, began = timeline.latest.run, [fold async for fold in timeline.segments()][-1].events[0]
    if not isinstance(began, Started):
        return None
    final = run.root.state if run.root and run.closed else None
    return RecordedChild(
        input=await timeline.open(StoredValue(value=began.input, address=began.opening.address)),
        input_versions=began.opening.versions or {},
        manifest=run.manifest,
        final=final and await timeline.value(final),
    )
