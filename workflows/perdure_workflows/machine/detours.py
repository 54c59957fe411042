"""Says where a run goes after a detour: a catch-up, or an approval that was asked again."""

from itertools import takewhile

from perdure_protocol.format1_rules import Rule
from perdure_protocol.manifest import END, is_within, parent
from perdure_protocol.position import Location, Visit, all_visits, node_at
from perdure_protocol.results import Stepped
from perdure_workflows.machine.turn import Turn


def lift(turn: Turn, loc: Location) -> list[Visit]:
    """Takes off the detours that suspend a visit, and returns those that are still due.

    There are some only if an effect's outcome is recorded late. Its state has then changed under
    every detour around it, and asking again for that effect would be to no purpose.
    """
    if not (Rule.DETOURS_OUTLIVE_OUTCOMES.applies(turn.run) and (around := [*loc.detours()])):
        return []
    for each in around:
        each.visit.verify = each.visit.request is not None
    own = [each for each in around if each.frame is loc.frame]
    moot = [*takewhile(lambda each: each.visit.detour == "ask_again", reversed(own))]
    turn.drop(moot, "its effect had already happened")
    stack = loc.frame.stack
    at = next(index for index, each in enumerate(stack) if each is loc.visit) + 1
    loc.frame.stack = stack[:at]
    return stack[at + len(moot) :]


def return_from(turn: Turn, loc: Location, result: Stepped, route: str | None) -> None:
    """After a detour, resumes the suspended visit, or switches to the route that the detour chose.

    For an approval that was asked again, `route` is where its previous yes led.
    """
    detour, frame, manifest = loc.visit, loc.frame, turn.run.graph
    current = {visit.node for visit in frame.stack}
    if detour.detour == "ask_again":
        stays = result.grant is not None and route in (None, result.next)
    elif manifest.in_supersteps(frame.graph):  # An approval there has only one way out.
        stays = result.stays is not False
        frame.stack = [v for v in frame.stack if not (v.detour and v.node in result.bypassed)]
    else:
        stays = result.next in current | (frame.passed.keys() - {*(detour.new_routes or ())})
        by_lap = Rule.BYPASSES_BY_THE_LAP.applies(turn.run)
        ends = [detour.node, *(v.node for v in frame.stack if not v.detour)] if by_lap else []
        onward = manifest.reachable([result.next], without=ends)
        bypassed = manifest.after(detour.node, without=ends) - onward
        if stays:
            frame.stack = [v for v in frame.stack if not (v.detour and v.node in bypassed)]
    if stays:
        for suspended in all_visits(frame):
            suspended.visit.verify = suspended.visit.request is not None
        return
    # A new route cannot lead out of a parallel branch, since its siblings are still running.
    way = (each for each in loc.outwards() if each.owner.frame is loc.owner.frame)
    home = next((each for each in way if each.frame.graph == parent(detour.node)), None)
    if home is None:
        how = "decided otherwise" if result.grant else "not approved"
        turn.end("rejected", f"'{detour.node}' was asked again and {how}.")
        return
    dropped = list(all_visits(home.frame, home.above, home.index))
    behind = [node for node in detour.abandons if not _did_not_happen(turn, node, dropped)]
    behind += [each.path for each in dropped if each.visit.doubt]
    if detour.detour == "ask_again" and result.grant:
        done = [*home.frame.acted, *(v.node for v in home.frame.stack if v.acted)]
        behind += [node for node in done if node in manifest.after(detour.node)]
    turn.drop(dropped, "the run took another route")
    home.frame.decision = frame.decision
    turn.go(home.frame, result.next)
    if behind:
        turn.run.reroute_warning = (
            f"{'Catching up on' if detour.detour == 'catch_up' else 'The new decision at'} "
            f"'{loc.path}' leads to {result.next}, a route that leaves behind the effect of "
            f"{', '.join(dict.fromkeys(behind))}. Run `perdure cancel {turn.id} --undo` to take "
            f"that back, or `perdure resume {turn.id}` to go on and let it stand."
        )
        ahead = manifest.may_come_to([result.next])
        if Rule.REPEATS_FORETOLD.applies(turn.run):
            if not ahead.isdisjoint(map(node_at, behind)):
                turn.run.reroute_warning += " The new route may then do it a second time."
            elif effect := min(filter(manifest.acts, ahead - {END}), default=None):
                turn.run.reroute_warning += f" The new route may then do '{effect}' as well."
        turn.log("blocked", "blocked", loc, detail=turn.run.reroute_warning)


def _did_not_happen(turn: Turn, node: str, dropped: list[Location]) -> bool:
    """Whether a node's effect, which was in doubt at the migration, has been ruled out since."""
    inside = [each for each in dropped if is_within(each.visit.node, node)]
    begun = (
        each.visit.acted
        or each.visit.doubt
        or any(is_within(name, node) for around in each.outwards() for name in around.frame.acted)
        for each in inside
    )
    return Rule.SETTLED_EFFECTS_NOT_LEFT.applies(turn.run) and bool(inside) and not any(begun)
