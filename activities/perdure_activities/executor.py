"""Runs the jobs of one strategy. Each returns a report, whatever the user's code does."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

from pydantic_core import to_json

from perdure_activities import (
    approvals,
    blocks,
    children,
    effects,
    keys,
    local_batch,
    riders,
    run_tasks,
    waits,
)
from perdure_activities.attempt import Attempt, Services, Superseded
from perdure_activities.error_text import Foreign, described, printable
from perdure_activities.labels import Labeler
from perdure_activities.observer import Try
from perdure_activities.peers import PeerTrouble
from perdure_activities.work import Work
from perdure_protocol import jobs, limits, results
from perdure_protocol.errors import Fail, InvalidValue, NotDone, RetryAfter, Unavailable
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import Job, Place
from perdure_protocol.manifest import Manifest
from perdure_protocol.position import NodeError
from perdure_protocol.results import Faulted, Report, Result
from perdure_protocol.stored_names import NAMED_QUEUE
from perdure_protocol.usage import Usage
from perdure_protocol.values import Handle, StoredValue, refs_in
from perdure_store.states import States
from perdure_store.stored_values import StoreTrouble, pack
from perdure_strategies.graph.program import Program
from perdure_strategies.graph.questions import Asking

logger = logging.getLogger("perdure.worker")

Relation = Literal["same", "retyped", "left", "other"]
"""How a worker's graph relates to a run's. `left`: the run moved off it, within one version.
`retyped`: it is the same graph, but what the run holds for its nodes must be checked again."""
NEEDS_FORMAT_2 = (
    "'{name}' has keys, children, queues or activities, or is adapted from another framework, "
    "which format 1 lacks. Stop the workers of the older Perdure, and unset PERDURE_FORMAT."
)
_OLD_FORMAT_SECONDS = 10.0
_SAME_GRAPH = ("same", "retyped")
Handler = Callable[[Any, Any], Awaitable[Result]]
_HANDLERS: dict[type, Handler] = {
    jobs.RunNode: local_batch.run_node,
    jobs.Deliver: waits.deliver,
    jobs.FindKey: keys.find_key,
    jobs.LookAtChild: children.look,
    jobs.StartSleep: waits.start_sleep,
    jobs.EndSleep: waits.end_sleep,
    jobs.RunEffect: effects.run_effect,
    jobs.Undo: effects.undo,
    jobs.Ask: approvals.ask,
    jobs.Notify: approvals.notify,
    jobs.ApplyDecision: approvals.apply_decision,
    jobs.Open: blocks.open_block,
    jobs.Join: blocks.join_block,
    jobs.Interrupt: blocks.interrupt,
    jobs.Bind: run_tasks.bind,
    jobs.Migrate: run_tasks.migrate_run,
    jobs.Plan: run_tasks.plan,
    jobs.Validate: run_tasks.validate,
    jobs.ContinueAsNew: run_tasks.continue_as_new,
    jobs.Probe: run_tasks.probe,
    jobs.Upgrade: run_tasks.upgrade,
    jobs.TakeOver: run_tasks.take_over,
    jobs.FindTurn: keys.find_turn,
    jobs.RunErrands: run_tasks.run_errands,
}


class Executor:
    def __init__(self, programs: Sequence[Program], services: Services) -> None:
        """`programs` are versions of one strategy. The older ones serve only pinned runs."""
        self._programs = sorted(programs, key=lambda program: program.manifest.version)
        self._services = services
        self._known: dict[str, Relation] = {}
        """By options digest: how a manifest that is not this worker's relates to it."""

    async def run(self, job: Job, attempt: Attempt) -> Report:
        try:
            report = await self._run(job, attempt)
        except (Superseded, asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise  # The caller reports these as an interruption, with the attempt's mark.
        except BaseException as error:
            if not (isinstance(error, Exception | Fail) or effects.began(job, attempt)):
                raise
            report = Report(format=job.format, result=_own_fault(error, job, attempt))
        if Rule.DOUBT_WITHOUT_FATE.applies(job) and job.task.tag in jobs.ACTING:
            report.untried = not effects.began(job, attempt)
        return report

    async def _run(self, job: Job, attempt: Attempt) -> Report:
        program, place = self._program(job), job.place
        mine = program.manifest_in(job.format)
        relation = await self._relation(job, program, mine, attempt)
        if (verdict := _gate(job, program, relation, attempt.run_id)) is not None:
            return Report(format=job.format, result=verdict)
        if relation in _SAME_GRAPH and job.fingerprint not in ("", mine.fingerprint):
            # The graph is the same, so the run keeps the fingerprint that it already has.
            mine = mine.model_copy(update={"fingerprint": job.fingerprint})
        path = (place.path or place.node) if place else None
        current = Try(program.manifest.name, attempt.run_id, attempt.execution, job, path)
        try:
            with self._services.observer.job(current):
                current.report = await self._report(job, program, mine, attempt)
        except Exception:
            if current.report is None:
                raise
            logger.exception("Run %s: telemetry failed", attempt.run_id)  # The report still holds.
        return current.report

    async def _relation(
        self, job: Job, program: Program, mine: Manifest, attempt: Attempt
    ) -> Relation:
        """Compares the job's graph with `program`, reading history only if their digests differ."""
        if _any_graph_does(job) or _version(job) != mine.version:
            return "other"
        rechecks = Rule.REDEPLOYS_RECHECK.applies(job)
        known = job.options == mine.options or (
            not rechecks and job.fingerprint == mine.fingerprint
        )
        if known or isinstance(job.task, jobs.Bind):
            return "same"
        if job.options not in self._known:
            theirs = await attempt.manifest(job.options)
            same: Relation = "retyped" if program.retypes(theirs) else "same"
            self._known[job.options] = same if program.matches(theirs) else "other"
        if self._known[job.options] != "other":
            return self._known[job.options] if rechecks else "same"
        if job.past_graphs and (
            any(map(program.is_named, job.past_graphs)) or await attempt.has_left(program)
        ):
            return "left"
        return "other"

    async def _report(self, job: Job, program: Program, mine: Manifest, attempt: Attempt) -> Report:
        services = self._services
        states = States(attempt.run_id, attempt.value, services.cache, services.blobs)
        usage, loading, event, prompt = Usage(), [], None, None

        def work_at(place: Place) -> Work[Any]:
            there = job if place is job.place else job.model_copy(update={"place": place})
            return Work(there, place, program.nodes[place.node], program, attempt, services, states)

        try:
            if job.place is None:
                whole_run = run_tasks.RunWork(program, mine, attempt, services, states)
                result = await _HANDLERS[type(job.task)](whole_run, job.task)
                changes = await states.changes()
                # Store a large result now: a failure later, in the codec, could not be reported.
                whole = Report(format=job.format, result=result, changes=changes).to_json()
                if len(to_json(whole)) > limits.EVENT_BYTES:
                    await pack(whole, attempt.run_id, services.blobs)
            else:
                loading = [Handle(ref=ref) for ref in sorted({*refs_in([job.place, job.task])})]
                while loading:
                    await states.load(loading[-1])
                    loading.pop()
                work = work_at(job.place)
                result, changes = await _watched(work)
                usage, prompt = work.usage, work.world.prompt
                event = work.event if isinstance(result, results.Stepped | results.Ended) else None
        except Exception as error:
            result, changes = _own_fault(error, job, attempt), None
            if isinstance(result, results.Stalled) and Rule.EXACT_PROBES.applies(job):
                result.needs = loading[-1:]
        # The run keeps its old types on record until a run task has checked it by the new ones.
        checked = job.place or (isinstance(result, results.Done) and not _any_graph_does(job))
        changed = job.identity == mine.identity and job.options != mine.options
        options = mine if changed and (checked or not Rule.REDEPLOYS_RECHECK.applies(job)) else None
        report = Report(
            format=job.format, result=result, changes=changes, usage=usage, options=options
        )
        labeler = Labeler(job, program, states)
        report.event, report.prompt = event, prompt
        report.labels = await labeler.after(result, job.place)
        await riders.add_to(report, job, program, states, work_at, labeler)
        return report

    def _program(self, job: Job) -> Program:
        wanted = _version(job) if job.pinned else None
        pinned = (program for program in self._programs if program.manifest.version == wanted)
        return next(pinned, self._programs[-1])


def _version(job: Job) -> int:
    return (job.task.versions or {}).get("", 0) if isinstance(job.task, jobs.Bind) else job.version


def _any_graph_does(job: Job) -> bool:
    return isinstance(job.task, jobs.ContinueAsNew | jobs.Upgrade | jobs.TakeOver | jobs.RunErrands)


def _own_fault(error: BaseException, job: Job, attempt: Attempt) -> Faulted | results.Stalled:
    """The result for an error in Perdure's own code. It leaves in doubt an effect that began."""
    if effects.began(job, attempt) or not isinstance(error, Unavailable):
        logger.error("Run %s: %s failed", attempt.run_id, job.task.tag, exc_info=error)
        return effects.with_fate(Faulted(error=described(error)), job, attempt)
    reason = f"{str(error).rstrip('.')}.{results.GOES_ON}"
    return results.Stalled(reason=printable(reason), store=isinstance(error, StoreTrouble))


def _gate(job: Job, program: Program, relation: Relation, run_id: str) -> Result | None:
    """None if this worker may run the job. Otherwise hands it back, or asks for a migration."""
    mine, task, version = program.manifest, job.task, _version(job)
    if _any_graph_does(job):
        return None
    needs = None
    if job.pinned and version and relation not in _SAME_GRAPH:
        needs = f"is pinned to version {version}", "or move the run with `perdure migrate --unpin`"
    elif version > mine.version or relation == "left":
        what = (
            f"version {version}"
            if version > mine.version
            else f"a later graph, also numbered {version}"
        )
        needs = f"is on {what}", f"or deploy this graph again as version {version + 1}"
    elif isinstance(task, jobs.Migrate) and task.target:
        target, fingerprint = task.target
        if mine.version < target or (mine.version == target and not program.is_named(fingerprint)):
            needs = f"is to move to version {target}", f"or run `perdure resume {run_id}` to stay"
    if needs is not None:
        where = f" on the queue '{job.queue.removeprefix(NAMED_QUEUE)}'" if job.queue else ""
        return results.HandedBack(
            reason=f"Run {run_id} {needs[0]}, and the worker that answers{where} has version "
            f"{mine.version} of '{mine.name}'. Start a worker that has its graph, {needs[1]}."
        )
    if job.format == 1 and mine.routing:  # It is tried again, since only then can it be upgraded.
        error = NodeError(node="", type="OldFormat", message=NEEDS_FORMAT_2.format(name=mine.name))
        return Faulted(error=error, retry_seconds=_OLD_FORMAT_SECONDS, counted=False)
    if relation == "same" or isinstance(task, jobs.Bind | jobs.Migrate | jobs.Plan):
        return None
    return results.Outdated()


async def _watched(work: Work[Any]) -> tuple[Result, StoredValue | None]:
    """Makes one attempt at the node, and retracts its live output if the attempt fails."""
    failed = True
    try:
        result, changes = await _try(work)
        failed = isinstance(result, Faulted) or bool(getattr(result, "error", None))
        failed |= work.partial is not None and result is work.partial.result
    except asyncio.CancelledError:
        failed = False  # An interrupt keeps what was shown, and a retry would replace it.
        raise
    finally:
        work.world.close(failed=failed)
    # Even a stopping worker must return this result, since an effect may have happened.
    with suppress(asyncio.CancelledError):
        await work.world.settled()
    return result, changes


async def _try(work: Work[Any]) -> tuple[Result, StoredValue | None]:
    task, timeout = work.job.task, work.node.timeout
    work.attempt.expect(timeout)
    if work.job.fenced and not isinstance(task, jobs.RunEffect | jobs.Undo):
        await work.attempt.fence(results.BEGAN)
    try:
        try:
            async with asyncio.timeout(timeout) as work.deadline:
                work.world.deadline = work.deadline.when()
                work.prepare()
                result = await _HANDLERS[type(task)](work, task)
        except TimeoutError:
            if work.deadline.expired():
                raise TimeoutError(f"it ran past its timeout of {timeout:g} s") from None
            raise
        if work.partial is not None and work.world.has_memories:
            # Facts are saved under the job's key, so the nodes that wrote them rerun in a new job.
            return work.partial.result, work.partial.changes
        changes = await work.states.changes(crowd=work.place.crowd)
        if work.world.has_memories and not isinstance(result, Faulted):
            if not isinstance(task, jobs.RunEffect | jobs.Undo):  # A stale attempt must not write.
                await work.attempt.fence(results.BEGAN)
            await work.world.save_memories(work.place.key)
        return result, changes
    except Asking as asking:
        return results.Asked(terms=asking.terms, holding=asking.holding, fate=work.fate), None
    except Fail as fail:
        if not isinstance(task, jobs.Notify | jobs.Undo):
            return results.Ended(
                status="failed", reason=printable(fail.reason), fate=work.fate
            ), None
        fault = Faulted(error=described(fail, work.ctx.node))
        return effects.with_fate(fault, work.job, work.attempt, work.fate), None
    except (Exception, SystemExit) as error:
        if work.partial is not None:  # The node that failed will run again in a job of its own.
            return work.partial.result, work.partial.changes
        if isinstance(error, StoreTrouble | PeerTrouble) and work.fate is None:
            raise
        expected = isinstance(error, InvalidValue | NotDone | RetryAfter | Foreign)
        message = "Run %s: '%s' raised %s: %s"
        details = work.attempt.run_id, work.ctx.node, type(error).__name__, printable(error)
        logger.warning(message, *details, exc_info=not expected)
        return _failed(work, error), None


def _failed(work: Work[Any], error: BaseException) -> Result:
    task = work.job.task
    fault = effects.fault_of(work, error) if task.tag in jobs.ACTING else work.fault(error)
    stuck = isinstance(task, jobs.RunEffect) and effects.in_doubt(work, task)
    if fault.retry_seconds is not None or stuck or isinstance(task, jobs.Undo | jobs.Notify):
        return fault
    try:
        following = work.program.choose(work.place.node, work.state(), "error")
    except (Exception, Fail):  # Report the node's error, not the one from choosing an edge.
        return fault
    if following is None:
        return fault
    return results.Stepped(
        next=following, error=fault.error, traceback=fault.traceback, fate=work.fate
    )
