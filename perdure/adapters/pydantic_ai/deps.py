"""Tells deps that are data from those that are live, and watches what a tool does to them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from types import NoneType
from typing import Any

from pydantic import PydanticUserError, create_model

from perdure.adapters.calls import AdaptedCall
from perdure.adapters.state_model import refusing_losses
from perdure_strategies.agents.writes import Writes
from perdure_strategies.context import Context
from perdure_strategies.state.checks import unfit_fields

logger = logging.getLogger("perdure.agents")

_PLAIN = (str, int, float, list, dict, set, NoneType)


def can_be_json(deps_type: Any) -> bool:
    if deps_type in (object, NoneType, None, Any):
        return False
    try:
        return not unfit_fields(create_model("Deps", deps=(deps_type, ...)))
    except (PydanticUserError, NameError):
        return False


@contextmanager
def keeping_changes(
    tool: str, call: AdaptedCall, ctx: Context[Any], deps: object
) -> Iterator[None]:
    """Deps from the run's input are state, and are kept. A live object is only watched."""
    if getattr(ctx.outer, "deps", None) is not None:
        writes = Writes(tool, ["deps"], ctx)
        with refusing_losses(ctx.outer, "deps"):
            yield
        call.keep(writes.change())
        return
    before = _plain_data(deps)
    yield
    after = _plain_data(deps)
    for name in (name for name in before | after if before.get(name) != after.get(name)):
        logger.warning(
            "Tool '%s' changed %s, which all runs on this worker share and no other worker sees. "
            "To keep it with the run, give the deps in the run's input.",
            tool,
            name,
        )


def _plain_data(deps: object) -> dict[str, object]:
    fields = {f"deps.{name}": value for name, value in getattr(deps, "__dict__", {}).items()}
    fields["deps"] = deps
    return {name: copy(value) for name, value in fields.items() if isinstance(value, _PLAIN)}
