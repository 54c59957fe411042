"""Reads `model=`, which is a model, its name, or a function of the state that gives either."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from perdure_protocol.errors import InvalidValue
from perdure_strategies.agents.models import Model, with_fallbacks
from perdure_strategies.graph.checks import accepts
from perdure_strategies.graph.queues import Queue, queue_clashes
from perdure_strategies.graph.signatures import WorkOptions

S = TypeVar("S")

ModelChoice: TypeAlias = Model | str | Callable[[S], Model | str]


class Chooser:
    """Gives the model to ask in a state, and the options of the nodes that ask it.

    A step's queue is fixed before the step starts. So a model that names another queue is refused,
    since asking it would pass that queue's rate limit by. Raises InvalidValue.
    """

    def __init__(self, choice: ModelChoice[Any], options: WorkOptions) -> None:
        self._choice, self._given = choice, options
        self._queue = None if (queue := options.get("queue")) is None else Queue.of(queue)
        if callable(choice):
            check_plain(choice, "model")
            return
        model = Model.of(choice)
        if self._queue is None and model.queue is not None:
            self._queue = Queue.of(model.queue)
        for each in (Queue.of(each.queue) for each in with_fallbacks(model) if each.queue):
            if self._queue and self._queue == Queue(each.name):
                self._queue = each  # It may have the rate.
        self._check(model)

    def __call__(self, state: Any) -> Model:
        model = Model.of(self._choice(state) if callable(self._choice) else self._choice)
        self._check(model)
        return model

    @property
    def options(self) -> WorkOptions:
        return self._given if self._queue is None else self._given | {"queue": self._queue}

    def instead(self, model: Model | str) -> "Chooser":
        """For other requests of the same block, which that model is to answer on its own queue."""
        queue = Model.of(model).queue
        return Chooser(model, self._given if queue is None else self._given | {"queue": queue})

    def _check(self, model: Model) -> None:
        own = self._queue
        for each in with_fallbacks(model):
            wanted = None if each.queue is None else Queue.of(each.queue)
            if wanted is None or wanted == own or (own and wanted == Queue(own.name)):
                continue
            for problem in queue_clashes(filter(None, [own, wanted])):
                raise InvalidValue(problem)
            rate = f", per_second={wanted.per_second}" if wanted.per_second else ""
            where = f"on '{own.name}'" if own else "on no queue"
            if own and own.name == wanted.name:
                where = "on a queue of that name which lacks its rate"
            raise InvalidValue(
                f"model '{each.name}' names the queue '{wanted.name}', but would be asked {where}. "
                "A block's models and their fallbacks share one queue. Give the block "
                f"queue=Queue('{wanted.name}'{rate}), and its models that queue or none"
            )


def check_plain(function: object, option: str) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function) or not accepts(function, 1):
        raise InvalidValue(f"a function given as {option}= must be a plain `def` of the state")
