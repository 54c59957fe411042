"""Finds what waits for `resolve`, and names each attempt with a token."""

from typing import NamedTuple

from perdure_protocol.position import Location, Progress, all_visits
from perdure_protocol.run import Run
from perdure_workflows.runs.views import Unresolved

KEY_CHARS = 12


class Waiting(NamedTuple):
    shown: Unresolved
    progress: Progress
    loc: Location | None
    """None for an undo."""


def unresolved(run: Run) -> list[Waiting]:
    """The effects, kept outcomes and undos that wait for a person's word."""
    found: list[tuple[str, Progress, Location | None]] = [
        *((loc.path, loc.visit, loc) for loc in all_visits(run.root) if loc.visit.unsettled),
        *((undo.effect.path, undo, None) for undo in run.undos[:1]),
    ]
    return [_waiting(run, path, progress, loc) for path, progress, loc in found if progress.blocked]


def _waiting(run: Run, path: str, progress: Progress, loc: Location | None) -> Waiting:
    key = progress.key or ""
    shown = Unresolved(
        kind="undo" if loc is None else "kept" if loc.visit.twin else "effect",
        node=path,
        key=key,
        # An undo that a later rollback begins anew has the same key, and counts from 1 again.
        attempt=f"{key[:KEY_CHARS]}-{run.epoch}-{progress.attempts}",
    )
    return Waiting(shown, progress, loc)
