"""`perdure.testing.harness`, blocking.

Written by `python -m tests.application.derive_sync`. Do not edit.
"""

from __future__ import annotations

from datetime import datetime
from typing import Any, Self

from perdure.sync._calls import call
from perdure.sync._derived.client import Client
from perdure.sync._wrapping import Entered
from perdure.testing.activities import Activities
from perdure.testing.harness import Harness as _Harness
from perdure.testing.models import Script
from perdure.testing.worker import Moment
from perdure_protocol.records import Duration
from perdure_strategies.graph.builder import Graph
from perdure_workflows.runs.garbage import Collected


class Harness(Client, of=_Harness):
    """Runs strategies with the real machine and executor, and no server. Use it with `with`.

    A run moves only while the test waits for it, one job at a time. Waiting for a run that has
    nothing to do before a timer skips to that timer.

    Args:
        strategies: Those to serve. `start` adds the one it is given, if none has that name.
        model: Writes the reply to every model request. It must depend on the request alone.
        deps: Given to nodes as `ctx.deps`, in place of what the lifespans would yield.
        activities: Functions by name, in place of the activities that `activity` nodes call.
        seed: Harnesses with the same seed give their runs the same effect keys.
    """

    _async: _Harness

    def __init__(
        self,
        *strategies: Graph[Any, Any],
        model: Script | None = None,
        deps: object = None,
        activities: Activities | None = None,
        seed: str | None = None,
    ) -> None:
        self._async = _Harness(
            *strategies, model=model, deps=deps, activities=activities, seed=seed
        )

    @property
    def deps(self) -> object:
        return self._async.deps

    @deps.setter
    def deps(self, value: object) -> None:
        self._async.deps = value

    @property
    def activities(self) -> Any:
        return self._async.activities

    @activities.setter
    def activities(self, value: Any) -> None:
        self._async.activities = value

    def __enter__(self) -> Self:
        self._entered = Entered(self._async)
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.leave(*exception)

    @property
    def model(self) -> Script | None:
        return self._async.model

    @model.setter
    def model(self, script: Script | None) -> None:
        self._async.model = script

    @property
    def now(self) -> datetime:
        """The time as runs see it. The clocks that nodes read are not changed."""
        return self._async.now

    def deploy(self, *strategies: Graph[Any, Any]) -> None:
        """Replaces the workers of these strategies. Older versions among them serve pinned runs.

        Their children are served too, unless a strategy of that name is served already.
        """
        self._async.deploy(*strategies)

    def crash(self, at: str, moment: Moment = "after") -> None:
        """Kills the worker once, the next time that it works on the node of that name or path.

        `before`: none of the node has run. `during`: an effect is marked as begun, and has not
        been called. `after`: the node has run, and its result is lost.
        """
        self._async.crash(at, moment)

    def advance(self, duration: Duration = 0) -> None:
        """Lets that much time pass, in which schedules fire and every run does all that it can."""
        call(self._async.advance(duration))

    def gc(
        self, *, older_than: Duration | None = None, dry_run: bool = False, adopt: bool = False
    ) -> Collected:
        """The store is the harness's own, so there is no need to `adopt` it."""
        return call(self._async.gc(older_than=older_than, dry_run=dry_run, adopt=adopt))
