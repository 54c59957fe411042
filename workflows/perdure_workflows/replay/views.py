"""What a replay reports."""

from typing import Literal

from pydantic import Field

from perdure_protocol.records import Json, View

What = Literal["state", "route", "prompt", "input", "time", "key"]


class Difference(View):
    what: What
    """`input` is what a block, a tool, a child or someone else's activity is given."""
    field: str
    """Such as `lines.2.price`. It is empty for the whole."""
    recorded: Json
    replayed: Json


class ReplayedRun(View):
    id: str
    verdict: Literal["same", "differs", "unknown"]
    step: int | None = None
    """The first that differs, or else the first that is not known, as `perdure log` numbers it."""
    node: str | None = None
    reason: str | None = None
    differences: list[Difference] = []
    """The first twenty of that step."""
    traceback: str | None = None
    """If the new code raised there."""
    state: Json = Field(default=None, exclude_if=lambda state: state is None)
    """With `node=`: the state that it left in its last rerun."""


class ReplayReport(View):
    runs: list[ReplayedRun]

    @property
    def ok(self) -> bool:
        """No run differs. Some may be unknown."""
        return all(run.verdict != "differs" for run in self.runs)
