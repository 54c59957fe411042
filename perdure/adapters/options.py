"""What a user tells an adapter: which nodes and tools act on the world, and with which options."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeAlias, TypedDict

from perdure_protocol.errors import DefinitionError
from perdure_protocol.labels import LabelValues
from perdure_protocol.records import Duration
from perdure_protocol.usage import Budget
from perdure_protocol.waitlists import Key
from perdure_strategies.graph.queues import Queue

OF_A_NODE = ("retries", "timeout", "backoff", "queue", "idempotent", "settle")
"""The options that go to `Graph.effect` as they are."""


class StrategyOptions(TypedDict, total=False):
    """As for `Strategy`."""

    version: int
    max_steps: int
    budget: Budget
    undo_on_failure: bool
    exclusive: Callable[[Any], Key]
    labels: Callable[[Any], LabelValues]


class EffectOptions(TypedDict, total=False):
    """Those of `Strategy.effect`, or of `tool.effect` for a tool, and two more."""

    idempotent: bool
    undo: Callable[..., Any]
    reconcile: Callable[..., Any]
    settle: Duration
    retries: int
    timeout: Duration
    backoff: Duration
    queue: Queue | str
    approval: bool | str
    editable: Sequence[str]
    expires: Duration
    not_done: Sequence[type[Exception]]
    """The exceptions by which it says that it did nothing. The framework may handle those."""
    asks_first: bool
    """It asks a person from inside, and does nothing to the world before its last question."""


Effects: TypeAlias = Collection[str] | Mapping[str, EffectOptions]


class Declared:
    """The names in `effects=` and `read_only=`, and every problem found with a definition."""

    def __init__(self, effects: Effects, read_only: Collection[str]) -> None:
        self.problems: list[str] = []
        self.read_only = self._names(read_only, "read_only")
        self.effects: dict[str, EffectOptions] = {
            name: self._options(name, effects[name]) if isinstance(effects, Mapping) else {}
            for name in self._names(effects, "effects")
        }
        for name in self.effects.keys() & {*self.read_only}:
            self.problems.append(f"'{name}' is under both effects= and read_only=. Choose one")

    def of_tool(self, name: str) -> EffectOptions | None:
        """None for a tool that is safe to repeat. Any other is an effect."""
        return None if name in self.read_only else self.effects.get(name, {})

    def refuse_unknown(self, names: Iterable[str], known: Collection[str], what: str) -> None:
        for name in (name for name in names if name not in known):
            near = get_close_matches(name, list(known), 1)
            mend = f"Did you mean '{near[0]}'?" if near else f"It has: {', '.join(known) or 'none'}"
            self.problems.append(f"'{name}' is no {what}. {mend}")

    def check_options(self, options: Mapping[str, object]) -> None:
        known = sorted(StrategyOptions.__optional_keys__)
        for name in sorted(options.keys() - {*known}):
            self.problems.append(f"it cannot take {name}=. Of a Strategy's: {', '.join(known)}")

    def raise_problems(self, strategy: str) -> None:
        if self.problems:
            raise DefinitionError(strategy, list(dict.fromkeys(self.problems)))

    def _names(self, given: object, option: str) -> list[str]:
        names = [given] if isinstance(given, str) else given
        if isinstance(names, Collection) and all(isinstance(name, str) for name in names):
            return list(names)
        self.problems.append(f"{option}= must give names as text, such as ['refund']")
        return []

    def _options(self, name: str, given: Any) -> Any:
        if not isinstance(given, Mapping):
            self.problems.append(f"the options of '{name}' must be a dict, such as {{}}")
            return {}
        known = sorted(EffectOptions.__optional_keys__)
        for option in sorted(given.keys() - {*known}):
            self.problems.append(f"'{name}' cannot take {option}. It takes: {', '.join(known)}")
        classes = given.get("not_done", ())
        classes = classes if isinstance(classes, list | tuple | set) else [classes]
        if not all(isinstance(each, type) and issubclass(each, Exception) for each in classes):
            self.problems.append(f"not_done of '{name}' must list classes of exception")
            classes = []
        return {**given, "not_done": tuple(classes)}
