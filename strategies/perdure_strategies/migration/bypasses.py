"""Finds an effect that a run has gone around, and that the new graph puts in its way.

A run keeps its position, but what it means to stand there can change. Where refunds that were
turned down used to wait, there may now be those that are about to be paid.
"""

from collections.abc import Iterator

from perdure_protocol.manifest import END, START, closure, is_within, parent
from perdure_strategies.migration.chain import Unmovable
from perdure_strategies.migration.lines import position
from perdure_strategies.migration.trail import Trail


def weigh(trail: Trail, catch_ups: list[str]) -> None:
    """Warns, or raises Unmovable."""
    missed, effects = trail.missed, _newly_ahead(trail)
    if due := [*filter(missed.new.acts, catch_ups), *effects]:
        _refuse_if_turned_down(trail, due[0])
    listed = missed.chain.listed("catch_up")
    for effect in (name for name in effects if not any(is_within(name, n) for n in listed)):
        olds = (n for n in missed.predecessors.get(effect, ()) if missed.old.acts(n))
        went_around = any(is_within(node, missed.frames[0].graph) for node in olds)
        answered = (n for n in trail.order if n in (trail.frame.decided or ()))
        if went_around and _is_rerouted(trail):
            risk = f"it went around effect '{effect}', which now lies ahead of it, and the routes "
            risk += "that it took have changed"
        elif asked := next(filter(trail.has_gained_a_choice, answered), None):
            risk = f"the answer at '{asked}' may now lead elsewhere, and effect '{effect}' is new "
            risk += "on its way"
        else:
            continue
        missed.refuse_or_warn(
            trail.graph,
            f"{risk}. Let the run finish on its own version. Only if every such run is to do that "
            f"effect, list it under catch_up in {missed.chain.where(trail.graph)}",
        )


def _refuse_if_turned_down(trail: Trail, effect: str) -> None:
    for approval in filter(trail.is_cut_off_by, trail.order):
        raise Unmovable(
            f"it was turned down at '{approval}', but its position is now only for approved runs, "
            f"and it would do '{effect}'. Let the run finish on its own version"
        )


def _newly_ahead(trail: Trail) -> list[str]:
    """The effects that did not lie ahead, and now do with no error and no going back."""
    old, new, missed = trail.missed.old, trail.missed.new, trail.missed

    def onward(node: str) -> Iterator[str]:
        return (edge.to for edge in new.edges(node) if edge.on != "error")

    starts = (name for at in trail.here - {END} for name in onward(at))
    ahead = closure(starts, onward, without={END, *missed.passed})
    effects = {name for node in ahead - trail.here for name in new.effects(node)}
    stood = {*map(position, missed.frames)} - {END} if effects else set()
    effects -= missed.passed | missed.successors(old.may_come_to(stood) - {END})
    return sorted(name for name in effects if not missed.chain.generated(parent(name)))


def _is_rerouted(trail: Trail) -> bool:
    missed = trail.missed
    is_gone = any(not missed.successor(node) for frame in missed.frames for node in frame.passed)
    return is_gone or any(map(trail.has_other_routes, (START, *trail.order)))
