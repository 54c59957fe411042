"""Handles the calls that were resolved or reconciled, whose changes to the deps nobody recorded.

Such a change may have been the tool's guard against doing the same again.
"""

import logging

from perdure.adapters.calls import AdaptedCall
from perdure_protocol.errors import PermanentError
from perdure_protocol.records import digest

logger = logging.getLogger("perdure.agents")


def note(call: AdaptedCall, unrecorded: list[str], field: str) -> None:
    """For a call that has ended, in a run whose tools can change that field."""
    if call.ran and call.native is None and not call.wrote:
        unrecorded.append(_mark(call))
        logger.warning(
            "A call of '%s' was resolved or reconciled, so any change that the tool made to the "
            "%s is lost. A reconcile can make it again, in ctx.outer.",
            call.tool,
            field,
        )


def refuse_repeat(call: AdaptedCall, unrecorded: list[str], field: str, run_id: str) -> None:
    if unrecorded and _mark(call) in unrecorded:
        raise PermanentError(
            f"the same call was resolved or reconciled before, so the {field} may lack the tool's "
            f"note that it is done. To go on, run `perdure rollback {run_id} --to tools --set "
            f"""'{{"progress.unrecorded": []}}'`, and set what the {field} should hold too"""
        )


def _mark(call: AdaptedCall) -> str:
    return digest(call.gist({}))[:12]
