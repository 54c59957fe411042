"""Defines `Client`. Rarely used imports are lazy, for a quick start."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar, overload
from weakref import WeakKeyDictionary

import temporalio.client
from pydantic import BaseModel

from perdure.client import MIGRATE_BATCH, MIGRATE_WAIT_SECONDS, REPLAY_RUNS
from perdure.client.many import approvals_of, read_each
from perdure.client.run import Run
from perdure.client.selection import checked_ids, selection, since_ms
from perdure_protocol import limits
from perdure_protocol.decisions import ApprovalRequest
from perdure_protocol.errors import InvalidValue
from perdure_protocol.formats import configured_format
from perdure_protocol.labels import LabelValues
from perdure_protocol.records import Duration, seconds
from perdure_protocol.statuses import State
from perdure_protocol.store_records import Fact
from perdure_protocol.unicode_text import check_text
from perdure_protocol.usage import Budget
from perdure_protocol.waitlists import Key, key_text
from perdure_store import open_blob_store
from perdure_store.interface import Store
from perdure_store.keys import Keyring
from perdure_strategies.memory import checked_subject
from perdure_workflows.runs import listing, starting, starting_with, subjects
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.inputs import checked_id
from perdure_workflows.runs.views import Receipt, RunSummary, UntakenEvent
from perdure_workflows.temporal.connection import with_keys
from perdure_workflows.temporal.large_payloads import with_overflow
from perdure_workflows.temporal.priority import priority_for

if TYPE_CHECKING:
    from perdure.client.schedules import Schedules
    from perdure_strategies.graph.builder import Graph
    from perdure_strategies.graph.program import Program
    from perdure_workflows.replay.views import ReplayReport
    from perdure_workflows.runs.bulk import BulkReport
    from perdure_workflows.runs.causes import CauseGroup
    from perdure_workflows.runs.erasing import Erasure
    from perdure_workflows.runs.garbage import Collected
    from perdure_workflows.runs.spending import UsageReport
    from perdure_workflows.versions.views import CheckReport, MigrateReport, VersionsReport

S = TypeVar("S", bound=BaseModel)

logger = logging.getLogger("perdure.client")

_READ_AT_ONCE = 20


class Client:
    """Get one from `connect` or `embedded`, or wrap a Temporal client of your own.

    The store is `store`, or else PERDURE_STORE. The keys are PERDURE_KEYS.
    """

    def __init__(
        self, temporal: temporalio.client.Client, *, store: Store | str | None = None
    ) -> None:
        self._connection = self._connect(temporal, store)
        self._embedded = False
        self._programs: WeakKeyDictionary[Graph[Any, Any], Program] = WeakKeyDictionary()

    def _connect(self, temporal: temporalio.client.Client, store: Store | str | None) -> Connection:
        keys = Keyring.from_env()
        blobs = open_blob_store(store, keys)
        temporal = with_overflow(with_keys(temporal, keys), blobs)
        return Connection(temporal, blobs, keys, format=configured_format())

    @property
    def temporal(self) -> temporalio.client.Client:
        """Temporal's own client, with the codecs that read and write Perdure's runs."""
        return self._connection.temporal

    @property
    def schedules(self) -> Schedules:
        """Adds, lists, pauses, resumes and removes the schedules that start runs."""
        from perdure.client.schedules import Schedules

        return Schedules(self._connection, self._program)

    @overload
    async def start(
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
    async def start(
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
    async def start(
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
        connection = self._connection
        named = strategy if isinstance(strategy, str) else self._program(strategy)
        given = starting.checked_input(named, input)
        run_id = starting.id_for(given.strategy, id)
        ranking = priority_for(priority, fairness_key, connection.keys)
        opening = await starting.opening_for(
            connection, given, pinned=pinned, budget=budget, subject=subject, labels=labels
        )
        if send is not None:
            await starting_with.start_and_send(
                connection, run_id, given, opening, ranking, send, by=by, id=command_id
            )
        elif by is not None or command_id is not None:
            raise InvalidValue("by= and command_id= are for the message of send=.")
        else:
            await starting.start(connection, run_id, given, opening, ranking)
        return Run(connection, run_id, None if isinstance(strategy, str) else strategy.state)

    async def publish(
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
        from perdure_workflows.runs import publishing

        named = strategy if isinstance(strategy, str) else self._program(strategy)
        return await publishing.publish(
            self._connection, named, event, key=key, id=id, keep=keep, by=by, subject=subject
        )

    def events(
        self, *, strategy: str | None = None, key: Key | None = None
    ) -> AsyncIterator[UntakenEvent]:
        """Lists the published events that no run has taken. The list may lag by about a second."""
        from perdure_workflows.runs import publishing

        return publishing.untaken(self._connection, strategy, key)

    def _program(self, strategy: Graph[Any, Any]) -> Program:
        if strategy not in self._programs:
            self._programs[strategy] = _compiled(strategy)
        return self._programs[strategy]

    @overload
    def run(self, id: str) -> Run[dict[str, Any]]: ...
    @overload
    def run(self, id: str, *, state: type[S]) -> Run[S]: ...
    def run(self, id: str, *, state: type[BaseModel] | None = None) -> Run[Any]:
        """Returns a handle on a run. Whether the run exists is checked when the handle is used."""
        return Run(self._connection, id, state)

    def runs(
        self,
        *,
        strategy: str | None = None,
        status: State | None = None,
        only_open: bool = False,
        labels: LabelValues | None = None,
        cause: str | None = None,
    ) -> AsyncIterator[RunSummary]:
        """Lists runs: open ones first, then newest first. The list may lag by about a second."""
        check_text([strategy, status], "The strategy's name or the status")
        wanted = selection(self._connection, strategy or None, labels, cause)
        wanted = replace(wanted, status=status, only_open=only_open)
        return (run.public() async for run in listing.summaries(self.temporal, wanted))

    async def causes(
        self, *, strategy: str | None = None, labels: LabelValues | None = None
    ) -> list[CauseGroup]:
        """Groups the blocked runs by strategy, node and kind of error. It reads no history."""
        from perdure_workflows.runs import causes

        wanted = replace(selection(self._connection, strategy, labels), status="blocked")
        return await causes.causes(self.temporal, wanted)

    async def usage(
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
        from perdure_workflows.runs import spending

        wanted = selection(self._connection, strategy, labels)
        wanted = replace(wanted, since_ms=since_ms(self._connection, since))
        return await spending.usage(self.temporal, wanted, by)

    async def resume_all(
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
        from perdure_workflows.runs import bulk

        wanted = selection(self._connection, strategy, labels, cause)
        chosen = None if ids is None else checked_ids(ids)
        order = bulk.Order("resume", wanted, chosen, dry_run, per_second, limit, {"by": by})
        return await bulk.command(self._connection, order, progress)

    async def pause_all(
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
        from perdure_workflows.runs import bulk

        wanted = selection(self._connection, strategy, labels, cause)
        chosen = None if ids is None else checked_ids(ids)
        order = bulk.Order("pause", wanted, chosen, dry_run, per_second, limit, {"by": by})
        return await bulk.command(self._connection, order, progress)

    async def cancel_all(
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
        from perdure_workflows.runs import bulk

        wanted = selection(self._connection, strategy, labels, cause)
        chosen = None if ids is None else checked_ids(ids)
        order = bulk.Order(
            "cancel",
            wanted,
            chosen,
            dry_run,
            per_second,
            limit,
            {"by": by, "undo": undo, "reason": reason},
        )
        return await bulk.command(self._connection, order, progress)

    async def approvals(self, *, strategy: str | None = None) -> AsyncIterator[ApprovalRequest]:
        """Lists the open approval requests, newest run first.

        A run that cannot be read, as when its key is missing, is left out with a warning.
        """
        check_text(strategy, "The strategy's name")
        wanted = listing.Filter(strategy=strategy, asking=True, or_working=True)
        runs = listing.summaries(self.temporal, wanted)
        while batch := [each.id for _ in range(_READ_AT_ONCE) if (each := await anext(runs, None))]:
            found, unreadable = await read_each(map(self.run, batch), approvals_of)
            for run_id, why in unreadable.items():
                logger.warning("Run %s is left out: %s", run_id, why)
            for requests in found:
                for request in requests:
                    yield request

    async def check(
        self, *strategies: Graph[Any, Any], migration_timeout: Duration = limits.MIGRATION_SECONDS
    ) -> CheckReport:
        """Reports what deploying these would do to each open run and schedule.

        It runs no node, and writes nothing. As with a worker, older versions among them serve
        pinned runs, and `migration_timeout` limits one run's migration.
        """
        from perdure_strategies.graph.compiler import programs_by_name
        from perdure_workflows.versions import checking, scheduled_inputs

        programs, timeout = programs_by_name(strategies), seconds(migration_timeout)
        report = await checking.check(self._connection, programs, timeout)
        report.findings += await scheduled_inputs.findings(self._connection, programs, timeout)
        return report

    async def replay(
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
        from perdure_strategies.graph.compiler import newest_programs
        from perdure_workflows.replay import options, replaying

        asked = options.Options(node, at, recorded_nodes, recorded_fields, added_nodes, deps)
        programs, chosen = newest_programs(strategies), checked_ids(ids)
        return await replaying.replay_runs(
            self._connection, programs, chosen, last, asked, progress
        )

    async def migrate(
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
        from perdure_workflows.versions import migrating

        patterns = [ids] if isinstance(ids, str) else ids
        check_text([*patterns, at, by], "One of ids=, at= and by=")
        order = migrating.Order(patterns, from_version, at, unpin, batch, seconds(wait), by)
        return await migrating.migrate(self._connection, _compiled(strategy), order, progress)

    async def versions(self, strategy: Graph[Any, Any]) -> VersionsReport:
        """Counts open runs by version, and says which of its migrations they still need."""
        from perdure_workflows.versions import counting

        return await counting.count(self._connection, _compiled(strategy))

    async def import_checkpoint(
        self, document: Mapping[str, Any], *, id: str
    ) -> Run[dict[str, Any]]:
        """Starts a paused run from a checkpoint file (`Run.export`), with the same effect keys."""
        from perdure_workflows.runs import fork_and_import

        await fork_and_import.import_checkpoint(self._connection, document, id)
        return self.run(id)

    async def facts(self, *, subject: str | None = None, concept: str | None = None) -> list[Fact]:
        """Lists the facts in memory, oldest first."""
        return await subjects.facts(self._connection.blobs).listed(
            checked_subject(subject), concept
        )

    async def forget(
        self, *, subject: str | None = None, concept: str | None = None, id: str | None = None
    ) -> int:
        """Forgets the facts that match every argument given, and returns how many."""
        return await subjects.forget(self._connection.blobs, subject, concept, id)

    async def erase(self, id: str, *, end: bool = False) -> Erasure:
        """Removes a run from Temporal and the store. An open one is refused, unless `end`."""
        from perdure_workflows.runs import erasing_events

        return await erasing_events.erase_with_run(self._connection, checked_id(id), end=end)

    async def erase_events(self, strategy: str, *, key: Key) -> int:
        """Erases the events of one key that no run has taken, and returns how many."""
        from perdure_workflows.runs import erasing_events

        return await erasing_events.erase_key(self._connection, strategy, key_text(key))

    async def erase_subject(self, subject: str, *, end: bool = False) -> Erasure:
        """Erases each run started with this subject, and each fact and event about them."""
        from perdure_workflows.runs.erasing_subjects import erase_subject

        return await erase_subject(self._connection, subject, end=end)

    async def gc(
        self, *, older_than: Duration | None = None, dry_run: bool = False, adopt: bool = False
    ) -> Collected:
        """Clears the store of runs that Temporal no longer has, and of expired facts.

        `older_than` first erases the runs that closed that long ago. `adopt` vouches that no
        other Temporal uses this store.
        """
        from perdure_workflows.runs import garbage

        return await garbage.collect(
            self.temporal, self._connection.blobs, older_than, dry_run, adopt
        )


def _compiled(strategy: Graph[Any, Any]) -> Program:
    from perdure_strategies.graph.compiler import compile_strategy

    return compile_strategy(strategy)
