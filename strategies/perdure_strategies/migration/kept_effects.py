"""Finds a new effect that may take the place of one that a rollback has kept.

The run reuses a kept outcome only at that very node. Any other would act again.
"""

from collections.abc import Iterable

from perdure_protocol.manifest import parent
from perdure_strategies.migration.chain import Unmovable
from perdure_strategies.migration.missed_nodes import MissedNodes, member


def weigh(missed: MissedNodes, kept: Iterable[str]) -> None:
    """Warns, or raises Unmovable."""
    new, chain = missed.new, missed.chain
    for effect in sorted({*kept}):
        name, declared, _ = missed.lead(effect)
        fresh = [n for n in new.effects("") if n != name and n not in missed.predecessors]
        for other in (node for node in fresh if not chain.generated(parent(node))):
            risk = f"a rollback keeps effect '{effect}', and '{other}' may act in its place"
            if name is not None and name in new.nodes:
                graph = parent(name)
                if (first := member(other, graph)) and chain.alternatives[graph].route(first, name):
                    missed.refuse_or_warn(graph, f"{risk}. Let the run finish on its own version")
            elif not declared:
                raise Unmovable(
                    f"{risk}. Map it with nodes= in {chain.where('')}: to '{other}', or to None if "
                    "that is another"
                )
