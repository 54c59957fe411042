"""What the core needs of a framework whose graphs run in supersteps, and the state that they share.

The framework knows what its values are, and runs its nodes, routers and reducers. The core plans
the supersteps, and so can migrate them.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from pydantic import BaseModel, PrivateAttr

from perdure_protocol.records import Json
from perdure_protocol.supersteps import Plan, Task, Writes
from perdure_strategies.context import Context

Values = dict[str, Json]


class SuperstepState(BaseModel):
    """A node reads `_values`, and leaves its writes on its `_task`."""

    _values: Values = PrivateAttr(init=False)
    _plan: Plan = PrivateAttr(init=False)
    _catching_up: Task | None = None

    def _task(self, node: str) -> Task:
        """The task of the node that is running. A migration may have moved the run to it."""
        plan = self._plan
        if plan.catch_up and node in plan.catch_up.due:
            self._catching_up = self._catching_up or Task(node=node)
            return self._catching_up
        plan.tasks = plan.tasks or [Task(node=node)]
        plan.tasks[0].node = node
        return plan.tasks[0]


class Framework(Protocol):
    def apply(self, values: Values, writes: Sequence[Writes], *, ends_step: bool) -> Values:
        """The values after these writes, in order. Raises InvalidValue if they clash."""

    def own_name(self, node: str) -> str:
        """The framework's name for a node, by which the writes of a superstep are ordered."""

    def takes(self, field: str) -> bool:
        """Whether the field is part of the graph's input."""

    def may_send_to(self, node: str) -> bool:
        """Whether some code is seen to give that node inputs of its own."""

    def has_routers(self, node: str) -> bool: ...

    async def route(self, values: Values, plan: Plan, task: Task, ctx: Context[Any]) -> list[Task]:
        """Runs the routers of a finished task, on values to which its own writes are applied."""

    def resolved(self, values: Values, node: str, changes: dict[str, Json]) -> Writes:
        """The writes of an effect that a person says is done. Raises InvalidValue."""

    def accumulates(self, field: str) -> bool:
        """Whether a write is added to the field, and does not replace it."""
