"""A tool's node: has the framework run one call, with its validators, hooks and wrappers."""

import json
import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from pydantic_ai import (
    CallToolsNode,
    DeferredToolRequests,
    ModelRequestNode,
    RunContext,
    ToolApproved,
    exceptions,
    models,
)
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.toolsets import AbstractToolset
from pydantic_core import PydanticSerializationError

from perdure.adapters import unrecorded
from perdure.adapters.calls import AdaptedCall
from perdure.adapters.options import EffectOptions
from perdure.adapters.pydantic_ai import runs, stored
from perdure.adapters.pydantic_ai.approvals import Approver
from perdure.adapters.pydantic_ai.deps import keeping_changes
from perdure.adapters.pydantic_ai.guards import Guard
from perdure.adapters.pydantic_ai.inventory import KnownTool
from perdure.adapters.pydantic_ai.runs import Outermost, Run, Runner, WithRetries
from perdure.adapters.pydantic_ai.state import AgentState, Outcome
from perdure_protocol.errors import PermanentError
from perdure_strategies.agents.results import Result
from perdure_strategies.context import Context, world_of


@dataclass
class _OneCall(Outermost):
    guard: Guard
    approver: Approver
    retries: dict[str, int]
    _is_inside: bool = False

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return WithRetries(self.guard.around(toolset), self.retries)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, args: Any, handler: Any, **_: Any
    ) -> Any:
        if self._is_inside and not self.guard.gate.is_effect:
            cause = (
                f"It is read_only, and calls tool '{call.tool_name}' by itself. Make it an effect."
            )
            raise self.guard.gate.stop(PermanentError(cause))
        self._is_inside = True
        result = await handler(args)
        if ctx.in_flight.live():
            cause = "It left work in ctx.in_flight, which cannot outlive its activity. Await it."
            raise self.guard.gate.stop(PermanentError(cause))
        return result

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> NoReturn:
        if requests.calls:
            raise exceptions.UserError("It raised CallDeferred, and no worker can serve that call.")
        raise self.guard.gate.stop(self.approver.question(*requests.metadata.values()))


@dataclass
class ToolStep:
    runner: Runner
    name: str | None
    """The tool's name today, which a migration may have changed. None for `other_tool`."""
    effect: EffectOptions | None
    known: KnownTool | None

    async def run(self, call: AdaptedCall, ctx: Context[Any]) -> None:
        state: AgentState = ctx.outer
        name = self.name or call.tool
        guard = Guard(self.effect)
        approver = Approver(name, call, ctx, self.effect, self.known)
        capability = _OneCall(guard, approver, state.progress.tool_retries)
        # A replay may run a read-only tool, and that may ask another agent.
        offline = world_of(ctx).offline
        with (
            guard.gate,
            runs.final_errors(),
            models.override_allow_model_requests(False) if offline else nullcontext(),
        ):
            approved = approver.has_approved()
            given = call.for_tool(self.known.arguments if self.known else None, self.effect)
            if given is None:
                return
            unrecorded.refuse_repeat(call, state.progress.unrecorded, "deps", ctx.run_id)
            messages = state.all_messages()
            reply = messages[-1]
            assert isinstance(reply, ModelResponse)
            part = replace(_part_of(reply, state, ctx), tool_name=name)
            if approved or given != part.args_as_dict():
                part.args = json.dumps(given)
            reply.parts = [part]
            node: CallToolsNode[Any, Any] = CallToolsNode(
                reply,
                tool_call_results={part.tool_call_id: ToolApproved()} if approved else None,
            )
            with keeping_changes(name, call, ctx, self.runner.deps_of(state, ctx)):
                async with self.runner.open(state, ctx, messages, capability) as run:
                    following = await run.next(node)
                    if isinstance(following, ModelRequestNode):
                        _record(call, following.request, run, state)
            if call.native is None:
                raise PermanentError(
                    "The agent's run ended inside this call, by ctx.submit_output or by a hook. "
                    "Let the tool return, and the model give the output."
                )
            if guard.gate.is_effect and guard.has_returned and not call.ran:
                raise RuntimeError(f"it returned, but its model was to be told: {call.error}")
            if call.ran and guard.gate.is_effect and guard.has_returned:
                call.result = guard.result  # Its undo needs that, whatever a hook has made of it.


def _index(ctx: Context[Any]) -> int:
    """The call's place among those that run together, as in `tools[2]/refund`."""
    return int(re.findall(r"\[(\d+)\]", ctx.node)[-1])


def _part_of(reply: ModelResponse, state: AgentState, ctx: Context[Any]) -> ToolCallPart:
    wanted = state.progress.next_calls()[_index(ctx)].id
    return next(part for part in reply.tool_calls if part.tool_call_id == wanted)


def _record(call: AdaptedCall, request: ModelRequest, run: Run, state: AgentState) -> None:
    result = request.parts[0]
    assert isinstance(result, ToolReturnPart)
    try:
        [told] = stored.dump([request])
    except PydanticSerializationError:  # The tool has run, so this must not fail.
        result.content, result.metadata = Result.of(call.tool, result.content).value, None
        [told] = stored.dump([request])
    used = stored.dump_usage(run.usage - stored.load_usage(state.progress.usage))
    call.native = Outcome(request=told, usage=used, queued=runs.queued_in(run)).model_dump()
    if result.outcome == "success":
        call.ran, call.result = True, told["parts"][0]["content"]
    else:
        call.error = result.model_response_str(wrap_if_error=False)
