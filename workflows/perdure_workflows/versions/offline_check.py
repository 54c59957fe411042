"""Checks a deploy by comparing old manifests with the new graphs, without reading any run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import Manifest
from perdure_strategies.graph.program import Program
from perdure_strategies.migration import graph_diff
from perdure_strategies.migration.chain import Backward, Chain
from perdure_strategies.migration.field_diff import FieldChange
from perdure_strategies.migration.forecast import Obstacle, forecast
from perdure_strategies.migration.positions import undeclared
from perdure_workflows.versions import keys
from perdure_workflows.versions.views import CheckReport, Finding, FindingKind, FindingLevel


def check(programs: Sequence[Program], olds: Sequence[Manifest]) -> CheckReport:
    """Checks each strategy's newest version against the old manifests with the same name."""
    newest = {p.manifest.name: p for p in sorted(programs, key=lambda p: p.manifest.version)}
    if not any(old.name in newest for old in olds):
        names = ", ".join(dict.fromkeys(old.name for old in olds)) or "no strategy"
        raise InvalidValue(
            f"The manifest is of {names}, and TARGET has {', '.join(newest)}. A strategy must keep "
            "its name, which is that of its task queue."
        )
    found: list[Finding] = []
    for old in {(m.name, m.identity): m for m in olds}.values():
        if old.name in newest:
            found += against(old, newest[old.name])
        else:
            found.append(
                Finding(
                    strategy=old.name,
                    version=old.version,
                    kind="not_checked",
                    level="note",
                    reason="TARGET has no such strategy. Its runs need a worker that has.",
                )
            )
    return CheckReport(runs=[], groups=[], findings=found)


def against(old: Manifest, program: Program) -> list[Finding]:
    """Assumes the worst case: a run at every position, with a value in every field."""
    keyed = [*keys.turns(old, program.manifest), *keys.event_types(old, program.manifest)]
    if program.matches(old):
        return keyed
    chain = Chain(old.versions, program)
    try:
        found = [*same_number(old, program), *positions(old, program), *_routes(old, program)]
        return [*found, *_states(old, chain), *keyed]
    except Backward as error:
        return [_finding(old, "position", "blocks", f"A run cannot move: {error}.")]


def same_number(old: Manifest, program: Program) -> Iterator[Finding]:
    if graph_diff.under_same_number(old, Chain(old.versions, program)):
        reason = (
            f"The graph has changed, and is still version {old.version}. In a rolling deploy, "
            "nothing tells which of the two is newer, and a run may move to the older one. Give "
            f"it version={old.version + 1}."
        )
        yield _finding(old, "same_number", "warning", reason)


def positions(old: Manifest, program: Program) -> Iterator[Finding]:
    places: defaultdict[Obstacle, list[str]] = defaultdict(list)
    for at, obstacle in forecast(old, program).items():
        places[obstacle].append(at)
    level: FindingLevel
    for obstacle, names in places.items():
        if obstacle.certain:
            level, reason = "blocks", f"A run cannot move: {obstacle.reason}."
        else:
            level = "note"
            reason = f"Unless a mapping by state sees to it, a run cannot move: {obstacle.reason}."
        yield _finding(old, "position", level, reason, at=names)


def _routes(old: Manifest, program: Program) -> Iterator[Finding]:
    if names := [name for name, spec in program.manifest.nodes.items() if spec.undeclared]:
        yield _finding(
            old, "position", "warning", f"In the new graph, {undeclared(names[0])}.", names
        )


def _states(old: Manifest, chain: Chain) -> Iterator[Finding]:
    unfit = [change for change in graph_diff.compare(old, chain).fields if not change.fits]
    for graph in dict.fromkeys(change.graph for change in unfit):
        own = [change for change in unfit if change.graph == graph]
        state = chain.program.models[graph].cls.__name__
        if chain.converters(graph):
            reason = (
                f"{state} changed in {', '.join(change.name or 'type' for change in own)}. Only "
                "`perdure check` with a server can try its converter on real states."
            )
            yield _finding(old, "state", "note", reason)
            continue
        for change in own:
            level: FindingLevel = "warning" if change.change == "retyped" else "blocks"
            mend = f"Convert it in {chain.where(graph, state=True)}."
            yield _finding(old, "state", level, f"In {state}, {_fault(change)}. {mend}")


def _fault(change: FieldChange) -> str:
    field = f"field '{change.name}'"
    if change.change == "added":
        return f"{field} is new and has no default"
    if change.change == "retyped":
        return f"{field} was {change.old_type} and is {change.new_type}, so a value may not fit"
    return f"{field} is gone, so its value would be lost"


def _finding(
    old: Manifest, kind: FindingKind, level: FindingLevel, reason: str, at: Sequence[str] = ()
) -> Finding:
    return Finding(
        strategy=old.name, version=old.version, kind=kind, level=level, reason=reason, at=[*at]
    )
