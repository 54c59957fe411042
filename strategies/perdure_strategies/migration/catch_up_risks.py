"""Says where a catch-up may do what the new graph would not have done for this run."""

from collections.abc import Iterator

from perdure_protocol.manifest import END, closure
from perdure_strategies.migration.trail import Fork, Trail


def weigh(trail: Trail, catch_ups: list[str], skipped: list[str]) -> None:
    """Warns, or raises Unmovable."""
    earlier = trail.missed.chain.skipped_earlier(trail.graph) & {*trail.order}
    for catch_up in catch_ups:
        for name in sorted({*skipped, *earlier} & {*trail.targets(catch_up)}):
            _warn_if_ignored(trail, catch_up, name, is_earlier=name not in skipped)
        _weigh_alternatives(trail, catch_up)
        if not _is_surely_reached(trail, catch_up, catch_ups):
            for fork, _ in trail.ways_in(catch_up):
                _weigh_effects(trail, fork, catch_up)


def _warn_if_ignored(trail: Trail, catch_up: str, skipped: str, *, is_earlier: bool) -> None:
    chain = trail.missed.chain
    if not trail.is_always_taken(catch_up, skipped):
        risk = f"the run goes on even if the catch-up on '{catch_up}' sends it there"
        if is_earlier:
            warning = f"an earlier migration may have skipped '{skipped}', and {risk}"
        else:
            mend = f"To heed that, list it under catch_up in {chain.where(trail.graph)}"
            warning = f"'{skipped}' is skipped, so {risk}. {mend}"
        chain.warnings[warning] = None


def _weigh_alternatives(trail: Trail, catch_up: str) -> None:
    if done := trail.in_place_of(catch_up):
        trail.missed.refuse_or_warn(
            trail.graph,
            f"effect '{done}' is done, and the catch-up on '{catch_up}' may act in its place. List "
            f"it under skip in {trail.missed.chain.where(trail.graph)}, or let the run finish on "
            "its own version",
        )


def _weigh_effects(trail: Trail, fork: Fork, catch_up: str) -> None:
    if effect := trail.effect_beyond(fork, {catch_up}):
        where = trail.missed.chain.where(trail.graph)
        risk = "is an effect" if trail.missed.new.acts(catch_up) else f"may lead it to '{effect}'"
        trail.missed.refuse_or_warn(
            trail.graph,
            f"the catch-up on '{catch_up}' {risk}, on a route that '{fork.name}' did not take. "
            f"List it under skip in {where}, or let the run finish on its own version",
        )


def _is_surely_reached(trail: Trail, catch_up: str, catch_ups: list[str]) -> bool:
    """A catch-up makes its own choice. Any other node's would be a guess, and for an effect it is
    not enough that no other route leads to the run."""
    acts = trail.missed.new.acts(catch_up)

    def is_guess(fork: Fork, first: str) -> bool:
        if trail.is_always_taken(fork.name, first):
            return False
        is_unsure = trail.has_gained_a_choice(fork.name) or trail.has_declined(fork, first)
        return (acts and is_unsure) or trail.is_optional(fork, first)

    def onward(name: str) -> Iterator[str]:
        has_a_say = acts and name != END and trail.choices(name) > 1
        for to in trail.targets(name):
            is_sure = name in catch_ups or trail.is_always_taken(name, to)
            if is_sure or not (has_a_say or trail.has_way_around(name, to)):
                yield to

    starts = (first for fork, first in trail.ways_in(catch_up) if not is_guess(fork, first))
    return catch_up in closure(starts, onward)
