"""What a graph that runs in supersteps keeps beside its values, under the key `PLAN` of its state.

In such a graph, a node does not change the state and pick one edge. It leaves writes, and may lead
to several nodes. All the nodes that are due run at once, as one superstep, and see the same values.
Then their writes are applied together, and the next superstep is planned.

A superstep of one node is an ordinary visit. One of several is a visit to the graph's `FAN_OUT`
node, whose block has a branch for each task. A branch's state is only its own plan: its values are
those of the state around it, its base.
"""

from typing import Final

from perdure_protocol.manifest import leaf
from perdure_protocol.records import Json, Record

PLAN: Final = "__plan__"
GOTO: Final = "__goto__"
"""In the `--set` of a `resolve`: where the node would have led."""
CONTEXT: Final = "__context__"
"""In an input: the run's `Plan.context`."""
OUTCOME: Final = "native"
"""In the state of a tool's call: an object that has its `Writes` under "writes"."""
APPROVAL: Final = ".approval"


class Task(Record):
    """One run of a node. Every name here is relative to the graph."""

    node: str
    sent: bool = False
    """It has an `input` of its own, in place of the state."""
    input: Json = None
    options: Json = None
    """What else the framework sent it with."""
    writes: "Writes | None" = None
    """None until it has run."""
    outdated: bool = False
    """A migration could not convert its input or its writes."""


class Writes(Record):
    """What a task left."""

    update: list[tuple[str, Json]] = []
    """Each field that it wrote, with the value for that field's reducer."""
    replaced: dict[str, Json] = {}
    """The fields that it changed in place."""
    extra: dict[str, Json] = {}
    """What it returned for its routers alone."""
    goto: list[Task] = []
    """Where the node itself said to go."""
    routed: list[Task] | None = None
    """Where its routers said to go. None until they have run."""
    chose: bool = False
    """It had a say in where to go, so that no task at all means the end."""
    follows_edges: bool = True
    outward: Json = None
    """A command for the graph around. It ends this one."""
    resumed: bool = False
    """It waited for a person."""
    starts: bool = False
    """It only chose where to start, so it was no superstep."""


class Arrivals(Record):
    """The sources of a join that have run. Once all have, its target is due."""

    target: str
    sources: list[str]
    arrived: list[str] = []


class CatchUp(Record):
    """The nodes that a migration has a run catch up on, and what they must know of the run."""

    due: dict[str, list[str]]
    """Each of them, with the nodes that the run has passed since the place where it now lies."""
    passed: list[str] = []
    tasks: list[Task] = []
    """Those of this superstep, if it is fanned out."""
    decided: list[str] = []
    """The nodes on whose answers a later effect may count."""


class Plan(Record):
    graph: str = ""
    step: int = 1
    resumed: int = 0
    """The last step that waited for a person."""
    strayed: bool = False
    """A node has led somewhere that none of its edges does."""
    context: Json = None
    """What the run was started with, besides its values."""
    tasks: list[Task] = []
    """Those of this superstep. Empty at the start and the end, and while it is fanned out."""
    fanned: bool = False
    branch: bool = False
    joins: list[Arrivals] = []
    deferred: list[str] = []
    """The nodes that are due once no edge or route leads to another."""
    carried: list[Task] = []
    """Where catch-ups have led. These are due with the next superstep."""
    catch_up: CatchUp | None = None
    last: Task | None = None
    """The effect that made this state, for its undo, and for a rollback that keeps it."""
    outward: Json = None
    """As in `Writes`."""

    def pending(self, tasks: list[Task]) -> list[Task]:
        """What is sure to be due in a later superstep than that of `tasks`."""
        chosen = (to for task in tasks if task.writes for to in task.writes.goto)
        return [*(Task(node=name) for name in self.deferred), *self.carried, *chosen]

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_defaults=True)


def task_name(node: str) -> str:
    """The name of the task that a node of the manifest does, or is the approval of."""
    return leaf(node).removesuffix(APPROVAL)


def plan_of(state: Json) -> Plan:
    return Plan.model_validate(state.get(PLAN, {}))


def with_plan(values: dict[str, Json], plan: Plan) -> Json:
    """The plan comes first, so that a new field is a small patch."""
    return {PLAN: plan.to_json(), **values}


def values_of(state: Json) -> dict[str, Json]:
    return {name: value for name, value in state.items() if name != PLAN}


def without_plan(state: Json) -> Json:
    """Any state, as a user is to see it."""
    return values_of(state) if isinstance(state, dict) and PLAN in state else state


def is_branch(state: Json) -> bool:
    return isinstance(state, dict) and "branch" in state.get(PLAN, ())


def is_bare(state: Json) -> bool:
    """Whether it is the state of a branch, without the values of its base."""
    return is_branch(state) and len(state) == 1


def bare(state: Json) -> Json:
    return {PLAN: state[PLAN]}


def rebased(branch: Json, base: Json) -> Json:
    """A branch's state, with the values that its base has now."""
    return {**base, PLAN: branch[PLAN]}
