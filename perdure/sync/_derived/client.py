"""`perdure.client.client`, blocking.

Written by `python -m tests.application.derive_sync`. Do not edit.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast, overload

import temporalio.client
from pydantic import BaseModel

from perdure.client import MIGRATE_BATCH, MIGRATE_WAIT_SECONDS, REPLAY_RUNS
from perdure.client.client import Client as _Client
from perdure.client.client import S
from perdure.sync._calls import call, relayed
from perdure.sync._derived.run import Run
from perdure.sync._wrapping import Blocking, Items, wrapped
from perdure_protocol import limits
from perdure_protocol.decisions import ApprovalRequest
from perdure_protocol.labels import LabelValues
from perdure_protocol.records import Duration
from perdure_protocol.statuses import State
from perdure_protocol.store_records import Fact
from perdure_protocol.usage import Budget
from perdure_protocol.waitlists import Key
from perdure_store.interface import Store
from perdure_workflows.runs.views import Receipt, RunSummary, UntakenEvent

if TYPE_CHECKING:
    from perdure.sync._derived.schedules import Schedules
    from perdure_strategies.graph.builder import Graph
    from perdure_workflows.replay.views import ReplayReport
    from perdure_workflows.runs.bulk import BulkReport
    from perdure_workflows.runs.causes import CauseGroup
    from perdure_workflows.runs.erasing import Erasure
    from perdure_workflows.runs.garbage import Collected
    from perdure_workflows.runs.spending import UsageReport
    from perdure_workflows.versions.views import CheckReport, MigrateReport, VersionsReport


class Client(Blocking, of=_Client):
    """Get one from `connect` or `embedded`, or wrap a Temporal client of your own.

    The store is `store`, or else PERDURE_STORE. The keys are PERDURE_KEYS.
    """

    _async: _Client

    def __init__(
        self, temporal: temporalio.client.Client, *, store: Store | str | None = None
    ) -> None:
        self._async = _Client(temporal, store=store)

    @property
    def temporal(self) -> temporalio.client.Client:
        """Temporal's own client, with the codecs that read and write Perdure's runs."""
        return self._async.temporal

    @property
    def schedules(self) -> Schedules:
        """Adds, lists, pauses, resumes and removes the schedules that start runs."""
        from perdure.sync._derived.schedules import Schedules  # noqa: F401

        result = self._async.schedules
        return cast("Schedules", wrapped(result))

    @overload
    def start(
        self,
        strategy: Graph[S, Any],
        input: S | Mapping[str, Any],
        *,
        id: str | None = ...,
        pinned: bool = ...,
        budget: Budget | None = ...,
        subject: str | None = ...,
        labels: LabelValues | None = ...,
        priority: int | None = ...,
        fairness_key: str | None = ...,
        send: Any = ...,
        by: str | None = ...,
        command_id: str | None = ...,
    ) -> Run[S]: ...
    @overload
    def start(
        self,
        strategy: str,
        input: BaseModel | Mapping[str, Any],
        *,
        id: str | None = ...,
        pinned: bool = ...,
        budget: Budget | None = ...,
        subject: str | None = ...,
        labels: LabelValues | None = ...,
        priority: int | None = ...,
        fairness_key: str | None = ...,
        send: Any = ...,
        by: str | None = ...,
        command_id: str | None = ...,
    ) -> Run[dict[str, Any]]: ...
    def start(
        self,
        strategy: Graph[Any, Any] | str,
        input: BaseModel | Mapping[str, Any],
        *,
        id: str | None = None,
        pinned: bool = False,
        budget: Budget | None = None,
        subject: str | None = None,
        labels: LabelValues | None = None,
        priority: int | None = None,
        fairness_key: str | None = None,
        send: Any = None,
        by: str | None = None,
        command_id: str | None = None,
    ) -> Run[Any]:
        """Starts a run, with or without a worker. Repeating an id and input gives the same run.

        The same id with another input is refused. A `pinned` run finishes on the version that it
        starts on. `subject` is the person whom it is about, for memory and for erasure. `labels`
        are names and values by which it is found.

        When workers are busy, `priority` 1 goes first and 5 last, and the default is 3. Within
        one priority, runs with different values of `fairness_key` take turns.

        `send` is a message for the run, new or not, and `input` then counts only for a new one.
        `by` and `command_id` are as for `Run.send`. A refusal raises InvalidValue.
        """
        result = call(
            cast("Any", self._async).start(
                strategy,
                input,
                id=id,
                pinned=pinned,
                budget=budget,
                subject=subject,
                labels=labels,
                priority=priority,
                fairness_key=fairness_key,
                send=send,
                by=by,
                command_id=command_id,
            )
        )
        return cast("Run[Any]", wrapped(result))

    def publish(
        self,
        strategy: Graph[Any, Any] | str,
        event: BaseModel | Mapping[str, Any],
        *,
        key: Key,
        id: str | None = None,
        keep: Duration = limits.KEEP_SECONDS,
        by: str | None = None,
        subject: str | None = None,
    ) -> Receipt:
        """Gives an event to the one run that waits for `key`, now or within the time `keep`.

        It needs no worker. Within that time, the same `id` for the same key is the same event.
        `subject` is the person whom it is about, for erasure.
        """
        return call(
            self._async.publish(strategy, event, key=key, id=id, keep=keep, by=by, subject=subject)
        )

    def events(
        self, *, strategy: str | None = None, key: Key | None = None
    ) -> Generator[UntakenEvent, None, None]:
        """Lists the published events that no run has taken. The list may lag by about a second."""
        return Items(self._async.events(strategy=strategy, key=key))

    @overload
    def run(self, id: str) -> Run[dict[str, Any]]: ...
    @overload
    def run(self, id: str, *, state: type[S]) -> Run[S]: ...
    def run(self, id: str, *, state: type[BaseModel] | None = None) -> Run[Any]:
        """Returns a handle on a run. Whether the run exists is checked when the handle is used."""
        result = cast("Any", self._async).run(id, state=state)
        return cast("Run[Any]", wrapped(result))

    def runs(
        self,
        *,
        strategy: str | None = None,
        status: State | None = None,
        only_open: bool = False,
        labels: LabelValues | None = None,
        cause: str | None = None,
    ) -> Generator[RunSummary, None, None]:
        """Lists runs: open ones first, then newest first. The list may lag by about a second."""
        return Items(
            self._async.runs(
                strategy=strategy, status=status, only_open=only_open, labels=labels, cause=cause
            )
        )

    def causes(
        self, *, strategy: str | None = None, labels: LabelValues | None = None
    ) -> list[CauseGroup]:
        """Groups the blocked runs by strategy, node and kind of error. It reads no history."""
        return call(self._async.causes(strategy=strategy, labels=labels))

    def usage(
        self,
        *,
        by: str = "strategy",
        since: datetime | Duration | None = None,
        strategy: str | None = None,
        labels: LabelValues | None = None,
    ) -> UsageReport:
        """Adds up what runs have spent, by `strategy`, `version`, `day` or `label:NAME`.

        It counts the runs that started `since` a time, or so long ago. It reads no history.
        """
        return call(self._async.usage(by=by, since=since, strategy=strategy, labels=labels))

    def resume_all(
        self,
        *,
        cause: str | None = None,
        strategy: str | None = None,
        labels: LabelValues | None = None,
        ids: Sequence[str] | None = None,
        dry_run: bool = False,
        per_second: float | None = None,
        limit: int | None = None,
        by: str | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> BulkReport:
        """Resumes the blocked and paused runs that fit, by default ten a second.

        It is safe to cancel, and to repeat. A run with an effect in doubt is left as it is. `ids`,
        such as a dry run's, take the place of Temporal's list. At most `limit` runs get the
        command. `progress` is told how many runs have their verdict, and how many there are.
        """
        return call(
            self._async.resume_all(
                cause=cause,
                strategy=strategy,
                labels=labels,
                ids=ids,
                dry_run=dry_run,
                per_second=per_second,
                limit=limit,
                by=by,
                progress=relayed(progress),
            )
        )

    def pause_all(
        self,
        *,
        cause: str | None = None,
        strategy: str | None = None,
        labels: LabelValues | None = None,
        ids: Sequence[str] | None = None,
        dry_run: bool = False,
        per_second: float | None = None,
        limit: int | None = None,
        by: str | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> BulkReport:
        """Pauses the open runs that fit. The rest is as for `resume_all`."""
        return call(
            self._async.pause_all(
                cause=cause,
                strategy=strategy,
                labels=labels,
                ids=ids,
                dry_run=dry_run,
                per_second=per_second,
                limit=limit,
                by=by,
                progress=relayed(progress),
            )
        )

    def cancel_all(
        self,
        *,
        cause: str | None = None,
        strategy: str | None = None,
        labels: LabelValues | None = None,
        ids: Sequence[str] | None = None,
        undo: bool = False,
        reason: str | None = None,
        dry_run: bool = False,
        per_second: float | None = None,
        limit: int | None = None,
        by: str | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> BulkReport:
        """Cancels the open runs that fit. Only with `undo` is it paced by default.

        The rest is as for `resume_all` and `Run.cancel`.
        """
        return call(
            self._async.cancel_all(
                cause=cause,
                strategy=strategy,
                labels=labels,
                ids=ids,
                undo=undo,
                reason=reason,
                dry_run=dry_run,
                per_second=per_second,
                limit=limit,
                by=by,
                progress=relayed(progress),
            )
        )

    def approvals(self, *, strategy: str | None = None) -> Generator[ApprovalRequest, None, None]:
        """Lists the open approval requests, newest run first.

        A run that cannot be read, as when its key is missing, is left out with a warning.
        """
        return Items(self._async.approvals(strategy=strategy))

    def check(
        self, *strategies: Graph[Any, Any], migration_timeout: Duration = limits.MIGRATION_SECONDS
    ) -> CheckReport:
        """Reports what deploying these would do to each open run and schedule.

        It runs no node, and writes nothing. As with a worker, older versions among them serve
        pinned runs, and `migration_timeout` limits one run's migration.
        """
        return call(self._async.check(*strategies, migration_timeout=migration_timeout))

    def replay(
        self,
        *strategies: Graph[Any, Any],
        ids: Sequence[str] = (),
        last: int = REPLAY_RUNS,
        node: str | None = None,
        at: int | None = None,
        recorded_nodes: Sequence[str] = (),
        recorded_fields: Sequence[str] = (),
        added_nodes: Sequence[str] = (),
        deps: object = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> ReplayReport:
        """Runs this code over recorded runs, and names the first step at which each would differ.

        It takes the runs of `ids`, or else the `last` that started. It calls no model, and runs no
        effect, tool, undo or hook. Plain nodes do run here, and may read the world.

        Args:
            node: Rerun only this node, or only its visit `at` one step.
            recorded_nodes: These do not run. What they did is taken from history.
            recorded_fields: These are not compared, and are taken from history.
            added_nodes: New nodes through which the route may lead.
            deps: Given to nodes as `ctx.deps`, in place of what the lifespans would yield.
        """
        return call(
            self._async.replay(
                *strategies,
                ids=ids,
                last=last,
                node=node,
                at=at,
                recorded_nodes=recorded_nodes,
                recorded_fields=recorded_fields,
                added_nodes=added_nodes,
                deps=deps,
                progress=relayed(progress),
            )
        )

    def migrate(
        self,
        strategy: Graph[Any, Any],
        *,
        ids: Sequence[str] = (),
        from_version: int | None = None,
        at: str | None = None,
        unpin: bool = False,
        batch: int = MIGRATE_BATCH,
        wait: Duration = MIGRATE_WAIT_SECONDS,
        by: str | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> MigrateReport:
        """Moves open runs to a strategy that is deployed. It is safe to cancel, and to repeat.

        `ids` (patterns, as in a shell), `from_version` and `at` (an old node) narrow down the
        runs. One that would be blocked is left as it is. Each batch may take `wait` to move.
        `progress` is told how many of the open runs have been looked at, and how many there are.
        """
        return call(
            self._async.migrate(
                strategy,
                ids=ids,
                from_version=from_version,
                at=at,
                unpin=unpin,
                batch=batch,
                wait=wait,
                by=by,
                progress=relayed(progress),
            )
        )

    def versions(self, strategy: Graph[Any, Any]) -> VersionsReport:
        """Counts open runs by version, and says which of its migrations they still need."""
        return call(self._async.versions(strategy))

    def import_checkpoint(self, document: Mapping[str, Any], *, id: str) -> Run[dict[str, Any]]:
        """Starts a paused run from a checkpoint file (`Run.export`), with the same effect keys."""
        result = call(self._async.import_checkpoint(document, id=id))
        return cast("Run[dict[str, Any]]", wrapped(result))

    def facts(self, *, subject: str | None = None, concept: str | None = None) -> list[Fact]:
        """Lists the facts in memory, oldest first."""
        return call(self._async.facts(subject=subject, concept=concept))

    def forget(
        self, *, subject: str | None = None, concept: str | None = None, id: str | None = None
    ) -> int:
        """Forgets the facts that match every argument given, and returns how many."""
        return call(self._async.forget(subject=subject, concept=concept, id=id))

    def erase(self, id: str, *, end: bool = False) -> Erasure:
        """Removes a run from Temporal and the store. An open one is refused, unless `end`."""
        return call(self._async.erase(id, end=end))

    def erase_events(self, strategy: str, *, key: Key) -> int:
        """Erases the events of one key that no run has taken, and returns how many."""
        return call(self._async.erase_events(strategy, key=key))

    def erase_subject(self, subject: str, *, end: bool = False) -> Erasure:
        """Erases each run started with this subject, and each fact and event about them."""
        return call(self._async.erase_subject(subject, end=end))

    def gc(
        self, *, older_than: Duration | None = None, dry_run: bool = False, adopt: bool = False
    ) -> Collected:
        """Clears the store of runs that Temporal no longer has, and of expired facts.

        `older_than` first erases the runs that closed that long ago. `adopt` vouches that no
        other Temporal uses this store.
        """
        return call(self._async.gc(older_than=older_than, dry_run=dry_run, adopt=adopt))
