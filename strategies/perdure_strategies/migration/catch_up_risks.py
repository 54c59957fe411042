"""Says where a catch-up may do what the new graph would not have done for this run."""

from collections.abc import Iterable, Iterator

from perdure_protocol.manifest import closure
from perdure_strategies.migration.trail import Fork, Trail


def weigh(trail: Trail, catch_ups: list[str], skipped: list[str]) -> None:
    """Warns, or raises Unmovable."""
    for catch_up in catch_ups:
        for name in sorted({*skipped} & {*trail.targets(catch_up)}):
            _warn_if_ignored(trail, catch_up, name)
        ways_in = [*trail.ways_in(catch_up)]
        sure = (first for fork, first in ways_in if not trail.is_optional(fork, first))
        if catch_up not in _surely_reached(trail, sure, catch_ups):
            for fork, _ in ways_in:
                _doubt_effects(trail, fork, catch_up)


def _warn_if_ignored(trail: Trail, catch_up: str, skipped: str) -> None:
    chain = trail.missed.chain
    if trail.is_one_choice(catch_up, skipped):
        where = chain.where(trail.graph)
        warning = (
            f"'{skipped}' is skipped, so the run goes on even if the catch-up on '{catch_up}' "
            f"sends it there. To heed that, list it under catch_up in {where}"
        )
        chain.warnings[warning] = None


def _doubt_effects(trail: Trail, fork: Fork, catch_up: str) -> None:
    if effect := trail.effect_beyond(fork, {catch_up}):
        where = trail.missed.chain.where(trail.graph)
        risk = "is an effect" if trail.missed.new.acts(catch_up) else f"may lead it to '{effect}'"
        trail.missed.doubt(
            trail.graph,
            f"the catch-up on '{catch_up}' {risk}, on a route that '{fork.name}' did not take. "
            f"List it under skip in {where}, or let the run finish on its own version",
        )


def _surely_reached(trail: Trail, starts: Iterable[str], catch_ups: list[str]) -> set[str]:
    """A catch-up makes its own choice. Any other node's would be a guess."""

    def onward(name: str) -> Iterator[str]:
        for to in trail.targets(name):
            is_sure = name in catch_ups or trail.is_always_taken(name, to)
            if is_sure or not trail.is_one_choice(name, to):
                yield to

    return closure(starts, onward)
