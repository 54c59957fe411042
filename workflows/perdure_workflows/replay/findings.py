"""Judges what the new code gives against what was recorded: the same, different, or not known."""

import re
import sys
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice

from perdure_activities import tracebacks
from perdure_activities.error_text import described
from perdure_protocol.errors import Fail
from perdure_protocol.position import NodeError
from perdure_protocol.records import Json, dotted
from perdure_strategies.context import Offline
from perdure_strategies.migration.chain import Unmovable
from perdure_workflows.replay.differences import Mismatch, mismatches
from perdure_workflows.replay.rerun import NoDependencies, ReadsMemory
from perdure_workflows.replay.views import Difference, What

Produce = Callable[[], Awaitable[Json]]

_DIFFERENCES = 20
_WHOLE: dict[What, str] = {"input": "its input", "time": "its end", "key": "its key"}
# An error of the world may come and go with no change to the code. History has only its name.
_OF_THE_WORLD = re.compile(
    r"Time[dD]?[oO]ut|Connect|Network|HTTP|^(Service)?Unavailable|^RetryAfter$|^OSError$"
)
_A_TIME = re.compile(r"\d{4}-\d\d-\d\d|^[12]\d{9}(\d{3})?(\.\d+)?$")


class Differs(BaseException):
    """Ends a replay. It passes through the calls of the user's code."""

    def __init__(
        self, reason: str, differences: Collection[Difference] = (), traceback: str | None = None
    ) -> None:
        self.reason, self.differences, self.traceback = reason, list(differences), traceback


@dataclass
class Judge:
    """Judges one job. It raises Differs, and notes in `unknown` what it cannot know."""

    failure: NodeError | None
    """How the job had failed, if it had."""
    excused: Collection[str]
    """The fields that are not compared, at any depth."""
    unrecorded: Collection[str]
    """The new fields at the top of the state, of which history has no value."""
    repeats: bool
    """Whether code may be run a second time, to see if it gives the same."""
    unknown: list[str] = field(default_factory=list)

    async def outcome(self, produce: Produce) -> Json:
        """What the new code gives. It is `...` if that fails as it had, or cannot be known."""
        was = self.failure
        try:
            value = await produce()
        except ReadsMemory:
            self.unknown.append("It reads memory, and what that held then is not recorded.")
        except Offline as stop:
            self.unknown.append(str(stop))
        except (Unmovable, NoDependencies):
            raise
        except (Exception, Fail, SystemExit) as error:
            now = described(error)
            raises = f"It now raises {str(now).rstrip('.')}"
            if was is None or now.type != was.type:
                where = f", where it raised {was.type}" if was else ""
                self._changed(f"{raises}{where}.", _library_classes(error), error)
            elif now.message != was.message:
                said = f"{raises}, where it said: {was.message.rstrip('.')}."
                self.unknown.append(f"{said} That may be another fault.")
        else:
            if was is None:
                return value
            self._changed(f"It now succeeds, where it raised {str(was).rstrip('.')}.", [was.type])
        return ...

    def without_failure(self) -> "Judge":
        """For code other than the node's, whose failure no failure of the node excuses."""
        return replace(self, failure=None)

    def _changed(self, reason: str, types: list[str], error: BaseException | None = None) -> None:
        if not any(map(_OF_THE_WORLD.search, types)):
            raise Differs(reason, traceback=tracebacks.of(error) if error else None)
        self.unknown.append(f"{reason} That may be the world's doing, and not the code's.")

    async def compare(
        self,
        what: What,
        produce: Produce,
        expect: Callable[[bool], Awaitable[Json]],
        *,
        doubts_chance: bool = True,
    ) -> None:
        """`expect(True)` converts the recorded value anew, where `expect(False)` need not.

        A value that is another each time, such as the time or a new id, is no evidence.
        """
        if (mine := await self.outcome(produce)) is ...:
            return
        recorded = await expect(False)
        found = [each for each in mismatches(recorded, mine) if self._counts(what, each)]
        if found:  # A migration may fill in a new field by chance.
            found = _apart_from(found, [*mismatches(recorded, await expect(True))])
        if found and self.repeats and (again := await self.outcome(produce)) is not ...:
            steady = _apart_from(found, [*mismatches(mine, again)])
            if doubts_chance and (chance := next((e for e in found if e not in steady), None)):
                self.unknown.append(_by_chance(what, chance))
            found = steady
        if found:
            more = f", and {len(found) - 1} more" if len(found) > 1 else ""
            reason = f"{_OPENING[what]}{found[0].in_words(_WHOLE.get(what, 'it'))}{more}."
            if all(_A_TIME.search(str(value)) for value in (found[0].recorded, found[0].replayed)):
                reason += " If it reads the clock, give --recorded-field."
            raise Differs(reason, [each.public(what) for each in islice(found, _DIFFERENCES)])

    def _counts(self, what: What, mismatch: Mismatch) -> bool:
        top = mismatch.path[0] if mismatch.path and what == "state" else None
        return top not in self.unrecorded and not mismatch.is_in(self.excused)

    @contextmanager
    def at_most_unknown(self, why: str | None) -> Iterator[None]:
        """With a `why`, a difference may be due to that, and not to the code."""
        try:
            yield
        except Differs as found:
            if why is None:
                raise
            self.unknown.append(f"{found.reason} But {why}.")


_OPENING: dict[What, str] = {
    "state": "The state differs: ",
    "input": "What it is given differs: ",
    "time": "The sleep differs: ",
    "key": "It waits for another event: ",
}


def _library_classes(error: BaseException) -> list[str]:
    """The user's own `PaymentTimeout` is a rule of their business, whatever its name."""

    def is_library(module: str) -> bool:
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        top = module.partition(".")[0]
        return top in sys.stdlib_module_names or top == "perdure_protocol" or "-packages" in file

    return [each.__name__ for each in type(error).__mro__ if is_library(each.__module__)]


def _apart_from(found: list[Mismatch], unsteady: list[Mismatch]) -> list[Mismatch]:
    within = {each.path for each in unsteady}
    around = {each.path[:length] for each in unsteady for length in range(len(each.path))}
    return [
        each
        for each in found
        if each.path not in around
        and within.isdisjoint(each.path[:length] for length in range(len(each.path) + 1))
    ]


def _by_chance(what: What, mismatch: Mismatch) -> str:
    name = dotted([key for key in mismatch.path if isinstance(key, str)])
    if what in ("state", "input") and name:
        return f"Field '{name}' is another each time. Take it from history, with --recorded-field."
    return f"Its {what} is another each time. Take the node from history, with --recorded-node."
