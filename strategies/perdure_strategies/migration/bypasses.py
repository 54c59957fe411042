"""Finds an effect that a run has gone around, and that the new graph puts in its way.

A run keeps its position, but what it means to stand there can change. Where refunds that were
turned down used to wait, there may now be those that are about to be paid.
"""

from perdure_protocol.manifest import END, START, is_within, parent
from perdure_strategies.migration.chain import Unmovable
from perdure_strategies.migration.lines import position
from perdure_strategies.migration.trail import Trail


def weigh(trail: Trail) -> None:
    """Warns, or raises Unmovable."""
    if not (effects := _newly_ahead(trail)):
        return
    missed, where = trail.missed, trail.missed.chain.where(trail.graph)
    for approval in filter(trail.is_cut_off_by, (n for n in trail.order if n not in trail.here)):
        raise Unmovable(
            f"it was turned down at '{approval}', but its position is now only for approved runs, "
            f"and leads to '{effects[0]}'. Let the run finish on its own version"
        )
    listed = missed.chain.listed("catch_up")
    for effect in effects:
        olds = (n for n in missed.predecessors.get(effect, ()) if missed.old.acts(n))
        went_around = any(is_within(node, missed.frames[0].graph) for node in olds)
        is_meant = any(is_within(effect, name) for name in listed)
        if went_around and not is_meant and _is_rerouted(trail):
            missed.refuse_or_warn(
                trail.graph,
                f"it went around effect '{effect}', which now lies ahead of it, and the routes "
                "that it took have changed. Let the run finish on its own version. Only if every "
                f"such run is to do that effect, list it under catch_up in {where}",
            )


def _newly_ahead(trail: Trail) -> list[str]:
    """The effects to which the run may come without going back, and could not before."""
    old, new, missed = trail.missed.old, trail.missed.new, trail.missed
    ahead = {name for at in trail.here - {END} for name in new.after(at, without=missed.passed)}
    effects = {name for node in ahead - trail.here for name in new.effects(node)}
    stood = {*map(position, missed.frames)} - {END} if effects else set()
    effects -= missed.passed | missed.successors(old.may_come_to(stood) - {END})
    return sorted(name for name in effects if not missed.chain.generated(parent(name)))


def _is_rerouted(trail: Trail) -> bool:
    missed = trail.missed
    is_gone = any(not missed.successor(node) for frame in missed.frames for node in frame.passed)
    return is_gone or any(map(trail.has_other_routes, (START, *trail.order)))
