"""A worker whose own code fails now and then, and to which a state can go missing."""

import functools
import inspect
import sys
from dataclasses import replace

from perdure import Fail, Unavailable
from perdure.testing.worker import LocalWorker
from perdure_activities.executor import Executor
from perdure_protocol.jobs import Undo
from perdure_protocol.values import refs_in
from perdure_store.states import StateCache
from perdure_store.stored_values import StoreTrouble

OURS = ("perdure_activities", "perdure_store", "perdure_strategies", "perdure_protocol")
_RESUMABLE = inspect.CO_COROUTINE | inspect.CO_GENERATOR


class Unforeseen(BaseException):
    pass


class Tripwire:
    """Once armed, raises an exception on entering the nth function of ours that the job calls."""

    def __init__(self, rng):
        self.rng, self.error, self.armed = rng, None, False
        self.tripped = []
        """The functions in which it has raised."""

    def arm(self):
        self.left = self.rng.randrange(self.rng.choice((8, 40)))
        kind = self.rng.choice((RuntimeError, Unavailable, StoreTrouble, Fail, Unforeseen))
        self.error, self.armed, self.tracer = kind("ours"), True, sys.gettrace()
        sys.settrace(self._entered)

    def disarm(self):
        if self.armed:
            sys.settrace(self.tracer)
            self.armed = False

    def _entered(self, frame, event, argument):
        ours = frame.f_globals.get("__name__", "").startswith(OURS)
        if ours and not frame.f_code.co_flags & _RESUMABLE and _counts(frame):
            self.left -= 1
            if self.left < 0:
                self.tripped.append(frame.f_code.co_qualname)
                raise self.error


def _counts(frame):
    """Calls that fill a cache do not count, or a seed's story would depend on earlier seeds."""
    while frame and frame.f_globals is not vars(functools):
        if frame.f_code is Executor.run.__code__:
            return True
        frame = frame.f_back
    return False


class _Cache(StateCache):
    def __init__(self, missing):
        super().__init__()
        self.missing = missing

    def get(self, ref):
        if ref in self.missing:
            raise Unavailable(f"The value {ref} is missing")
        return super().get(ref)


class Worker(LocalWorker):
    def __init__(self, server, program, services, world):
        self.world = world
        super().__init__(server, [program], services)

    def restart(self):
        super().restart()
        cache = _Cache(self.world.missing)
        self._executor = Executor(self.programs, replace(self._services, cache=cache))

    async def attempt(self, activity, fenced=None):
        world, wire = self.world, self.world.tripwire
        if isinstance(activity.job.task, Undo):
            world.mislay(refs_in(activity.job.place))
        try:
            return await super().attempt(activity, fenced)
        except BaseException as error:
            if error is not wire.error:
                raise
            activity.execution.time_out(activity)  # The activity fails with no report.
            return None
        finally:
            wire.disarm()
