"""Decides which calls of a reply are to run, in which order, and which of them alone."""

from collections.abc import Hashable
from copy import copy
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart
from pydantic_ai.tool_manager import ToolManager

from perdure.adapters.pydantic_ai import stored
from perdure.adapters.pydantic_ai.inventory import Inventory
from perdure.adapters.pydantic_ai.runs import Run
from perdure.adapters.pydantic_ai.state import AgentState, Outcome, ReplyCall


async def plan_calls(
    run: Run, reply: ModelResponse, state: AgentState, inventory: Inventory
) -> list[ReplyCall]:
    """A call with invalid arguments is over at once, so that nobody is asked to approve it."""
    manager = run.ctx.deps.tool_manager
    if manager.tools is None:  # No request came before, so the reply holds only outputs.
        return []
    kinds = {name: tool.tool_def.kind for name, tool in manager.tools.items()}
    parts = [part for part in reply.tool_calls if kinds.get(part.tool_name) != "output"]
    if parts and len({part.tool_call_id for part in reply.tool_calls}) < len(reply.tool_calls):
        raise exceptions.UnexpectedModelBehavior("Two calls of one reply have the same id.")
    if external := [part.tool_name for part in parts if kinds.get(part.tool_name) == "external"]:
        raise exceptions.UserError(f"Tool '{external[0]}' is external, and no worker can run it.")

    projected = copy(run.usage)
    projected.tool_calls += len(parts)
    run.ctx.deps.usage_limits.check_before_tool_call(projected)

    # The framework too comes last to the calls that need approval.
    parts.sort(key=lambda part: kinds.get(part.tool_name) == "unapproved")
    in_turn = _can_change(getattr(state, "deps", None)) or _has_limit(manager)
    calls = [await _planned(part, manager, inventory) for part in parts]
    for call, part in zip(calls, parts, strict=True):
        call.alone = in_turn or manager.is_sequential(part)
    return calls


async def _planned(part: ToolCallPart, manager: ToolManager[Any], known: Inventory) -> ReplyCall:
    call = ReplyCall(id=part.tool_call_id, tool=part.tool_name)
    error = (await manager.validate_tool_call(part)).validation_error
    if error is None:
        made = known.call_of(call.tool, part.args_as_dict())
        call.arguments, call.filled = made.arguments, made.filled
        return call
    told = error.tool_retry if isinstance(error, exceptions.ToolRetryError) else error.tool_failed
    call.is_over, call.outcome = True, Outcome(request=stored.dump([ModelRequest([told])])[0])
    return call


def _can_change(deps: object) -> bool:
    """If so, each call must see what the one before it wrote."""
    if not isinstance(deps, Hashable):
        return True
    try:
        hash(deps)  # A frozen class may still hold a list.
    except TypeError:
        return True
    return deps is not None and type(deps).__hash__ is object.__hash__


def _has_limit(manager: ToolManager[Any]) -> bool:
    """`max_tool_concurrency` cannot be read, and one call at a time is within any.

    It shows only in that a manager hands out another kind of slot than a new one would.
    """
    unlimited = ToolManager(manager.toolset, tools={})
    slots: list[Any] = [each.acquire_tool_call_capacity("") for each in (manager, unlimited)]
    is_limited = slots[0].gen.ag_code is not slots[1].gen.ag_code
    return is_limited or manager.get_parallel_execution_mode() == "sequential"
