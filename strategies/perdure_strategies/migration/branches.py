"""Refuses a change after which a run's branches would run one node twice."""

from collections import Counter
from collections.abc import Callable
from itertools import permutations

from perdure_protocol.manifest import END, EdgeSpec, Manifest, join, parent
from perdure_protocol.position import Visit
from perdure_protocol.supersteps import Task, task_name
from perdure_strategies.graph.rehearsal import Rehearsal, TooManyWays
from perdure_strategies.migration import lines
from perdure_strategies.migration.chain import Unmovable
from perdure_strategies.migration.missed_nodes import MissedNodes


def refuse_overlaps(old: Visit | None, tasks: list[Task], graph: str, missed: MissedNodes) -> None:
    """`old` is the run's visit before the move, and `tasks` are its superstep's after it."""
    where, counts = missed.chain.where(graph), Counter(t.node for t in tasks if not t.sent)
    for name in (task.node for task in tasks if counts[task.node] > 1 and not task.writes):
        raise Unmovable(
            f"two of its branches would both be at '{name}'. Map one of them to END in {where}, to "
            "drop it"
        )
    routing = {join(graph, t.node) for t in tasks if t.writes is None or t.writes.follows_edges}
    nodes = sorted({join(graph, task.node) for task in tasks} & missed.new.nodes.keys())
    for first, second in permutations(nodes, 2):
        if first in routing and _precedes(missed.new, first, second):
            was, then = (_origin(old, node, missed) for node in (first, second))
            if was and then and not _precedes(missed.old, was, then):
                raise Unmovable(
                    f"it has a branch at each of '{first}' and '{second}', and the first now leads "
                    f"to the second, which would run twice. Map the node of the second to END in "
                    f"{where} if it is gone, or roll the run back to before both"
                )


def refuse_out_of_step(rehearsal: Rehearsal, old_graph: str | None, missed: MissedNodes) -> None:
    graph = rehearsal.lap.graph
    was = old_graph is not None and _shape(missed.old, old_graph, missed.successor)
    if was == _shape(missed.new, graph, lambda node: node):
        return
    try:
        if problem := rehearsal.problem():
            raise Unmovable(f"{problem}. Or let the run finish on its own version")
    except TooManyWays as untold:
        missed.chain.warnings[str(untold)] = None


def _shape(manifest: Manifest, graph: str, rename: Callable[[str], str | None]) -> set[object]:
    """What decides in which superstep each node runs."""
    specs = {node: manifest.nodes[node] for node in manifest.members(graph)}
    return {
        *((rename(edge.to), edge.conditional) for edge in manifest.graphs[graph].entry),
        *(
            (rename(node), spec.deferred, edge.to != END and rename(edge.to), *_kind(edge))
            for node, spec in specs.items()
            for edge in spec.edges
        ),
    }


def _kind(edge: EdgeSpec) -> tuple[bool, int]:
    return edge.conditional, len(edge.join or ())


def _precedes(manifest: Manifest, first: str, second: str) -> bool:
    """Whether edges lead from one to the other, and not only by way of a loop around both."""
    around = {*manifest.before(first, parent(first))} & {*manifest.before(second, parent(first))}
    return second in manifest.after(first, without=around)


def _origin(old: Visit | None, node: str, missed: MissedNodes) -> str | None:
    """The old node that maps to this one. Of several, one at which a branch stood."""
    names = (n for n in missed.old.nodes if missed.successor(n) == node)
    frames = old.block.frames.values() if old and old.block else ()
    stood = {task_name(lines.position(frame)) for frame in frames}
    return min(names, key=lambda name: task_name(name) not in stood, default=None)
