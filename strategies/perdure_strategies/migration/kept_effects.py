"""Finds a new effect that may take the place of one that a rollback has kept.

The run reuses a kept outcome only at that very node. Any other would act again.
"""

from collections.abc import Iterable

from perdure_protocol.manifest import START, Manifest, parent
from perdure_protocol.position import Frame, all_visits
from perdure_strategies.migration.chain import Unmovable
from perdure_strategies.migration.missed_nodes import MissedNodes, member


def weigh(missed: MissedNodes, kept: Iterable[str], moved: Frame | None) -> None:
    """Warns, or raises Unmovable."""
    effects = sorted({*kept})
    others = _new_effects_ahead(missed, moved) if effects else []
    for effect in effects:
        name, declared, _ = missed.lead(effect)
        for other in others:
            risk = f"a rollback keeps effect '{effect}', and '{other}' may act in its place"
            if name is not None and name in missed.new.nodes:
                _weigh_other_route(missed, name, other, risk)
            elif not (declared or missed.chain.was_dropped(effect)):
                _weigh_renaming(missed, effect, other, risk)


def _new_effects_ahead(missed: MissedNodes, moved: Frame | None) -> list[str]:
    new, ahead = missed.new, set[str]()
    for node in {loc.visit.node for loc in all_visits(moved)}:
        graph = parent(node)  # In supersteps, the plan may hold any node for later.
        ahead |= {*new.members(graph)} if new.in_supersteps(graph) else new.may_come_to([node])
    effects = {effect for node in ahead & new.nodes.keys() for effect in new.effects(node)}
    fresh = effects - missed.predecessors.keys()
    return sorted(effect for effect in fresh if not missed.chain.generated(parent(effect)))


def _weigh_other_route(missed: MissedNodes, effect: str, other: str, risk: str) -> None:
    chain, graph = missed.chain, parent(effect)
    first = member(other, graph)
    is_listed = not chain.listed("catch_up").isdisjoint([first, other])
    if first and not is_listed and chain.alternatives[graph].route(first, effect):
        missed.refuse_or_warn(
            graph,
            f"{risk}. Let the run finish on its own version, or list '{other}' under catch_up in "
            f"{chain.where('')} if it may do both",
        )


def _weigh_renaming(missed: MissedNodes, effect: str, other: str, risk: str) -> None:
    risk += f". Map it with nodes= in {missed.chain.where('')}: to '{other}', or to None if that "
    risk += "is another"
    followed = {missed.new_names.get(node, node) for node in _sources(missed.old, effect)}
    if followed & _sources(missed.new, other):
        raise Unmovable(risk)
    missed.refuse_or_warn(parent(other), risk)


def _sources(manifest: Manifest, node: str) -> set[str]:
    if node not in manifest.nodes:
        return set()
    graph = parent(node)
    names = (START, *manifest.members(graph))
    return {name for name in names if any(e.to == node for e in manifest.edges_from(name, graph))}
