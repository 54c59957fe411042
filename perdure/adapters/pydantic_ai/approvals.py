"""Asks a person about a call for which the framework wants approval once the call has begun."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from perdure.adapters.calls import AdaptedCall
from perdure.adapters.options import EffectOptions
from perdure.adapters.pydantic_ai.inventory import KnownTool
from perdure_protocol.decisions import Terms
from perdure_protocol.errors import InvalidValue, PermanentError
from perdure_protocol.patches import overlay
from perdure_strategies.agents import defaults
from perdure_strategies.context import Context
from perdure_strategies.graph import questions


@dataclass
class Approver:
    tool: str
    call: AdaptedCall
    ctx: Context[Any]
    effect: EffectOptions | None
    known: KnownTool | None

    def has_approved(self) -> bool:
        """Also puts the approver's edit into the call. Raises Asking if that is not valid.

        It does not wait for the tool to ask again. If the tool did not, the edit would be lost.
        """
        if not self.ctx._answers:
            return self.ctx.decision is not None and self.ctx.decision.approved
        try:
            edited = overlay(self.call.arguments, self.ctx._answers[-1].decision.edit or {})
            if edited != self.call.arguments and self.known and (model := self.known.arguments):
                model.validate(defaults.for_tool(model, edited, self.call.filled))
        except InvalidValue as error:
            terms = self._terms(f"The last edit was not valid: {error}.")
            raise questions.Asking(terms, holding=0, again=True) from None
        self.call.arguments = edited
        return True

    def question(self, metadata: object = None) -> BaseException:
        """What to raise to open the request."""
        try:
            if not self.has_approved():
                about = to_json(metadata, fallback=str).decode() if metadata else ""
                questions.ask(self.ctx, self._terms(about))
        except (questions.Asking, InvalidValue) as error:
            return error
        return PermanentError(
            "It raised ApprovalRequired though it was approved. Have it check "
            "ctx.tool_call_approved first."
        )

    def _terms(self, about: str) -> Terms:
        # An edit is saved only with the call's result. After a crash, these would not get it.
        has_hooks = any(option in (self.effect or {}) for option in ("undo", "reconcile"))
        return Terms(
            question=f"Allow this call of {self.tool}? {about}".strip(),
            shown=self.call.arguments,
            editable=[] if has_hooks else list(self.call.arguments),
        )
