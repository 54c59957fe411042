"""The `model` node: tells the model how its calls went, and makes one request.

It never runs a tool. If one reply holds both calls and an output, the calls go first, and the next
visit takes the output in place of making a request.
"""

from collections.abc import AsyncIterable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic_ai import CallToolsNode, ModelRequestNode, RunContext, ToolApproved, UserPromptNode
from pydantic_ai.messages import (
    AgentStreamEvent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.toolsets import AbstractToolset
from pydantic_graph import End

from perdure.adapters.pydantic_ai import reports, runs, stored
from perdure.adapters.pydantic_ai.inventory import Inventory
from perdure.adapters.pydantic_ai.planning import plan_calls
from perdure.adapters.pydantic_ai.runs import Outermost, Run, Runner, WithRetries
from perdure.adapters.pydantic_ai.state import AgentState, Progress
from perdure.adapters.state_model import refusing_losses
from perdure_protocol.errors import PermanentError
from perdure_strategies.context import Context


class _WantsTool(BaseException):
    """Stops the framework where it would run a tool. No `except Exception` can swallow it."""


@dataclass
class _NoTools(Outermost):
    progress: Progress

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return WithRetries(toolset, self.progress.tool_retries)

    async def wrap_tool_execute(self, ctx: RunContext[Any], **_: Any) -> NoReturn:
        raise _WantsTool

    async def handle_deferred_tool_calls(self, ctx: RunContext[Any], **_: Any) -> NoReturn:
        raise _WantsTool


@dataclass
class _Streaming(_NoTools):
    emit: Callable[[str], None]

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        async for event in stream:
            match event:
                case PartStartEvent(part=TextPart(content=text)) if text:
                    self.emit(text)
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)) if text:
                    self.emit(text)
            yield event


@dataclass
class ModelStep:
    runner: Runner
    inventory: Inventory
    stream: bool

    async def take(self, state: AgentState, ctx: Context[Any]) -> None:
        progress, messages = state.progress, state.all_messages()
        first = None if progress.run_id is None else _resume(progress, messages)
        capability = _Streaming(progress, ctx.emit) if self.stream else _NoTools(progress)
        saved = False
        has_deps = getattr(state, "deps", None) is not None
        with runs.final_errors(), refusing_losses(state, "deps") if has_deps else nullcontext():
            async with self.runner.open(state, ctx, messages, capability) as run:
                if run.result is None:  # A hook may have answered in the agent's place.
                    runs.enqueue(run, progress.queued)
                    await self._advance(run, first or run.next_node, state)
                    saved = True
        if run.result is not None:
            _save(run, state, run.result.all_messages())
            progress.calls, progress.finished, state.output = [], True, run.result.output
        elif not saved:
            raise PermanentError("A hook ended the agent's run with no result.")

    async def _advance(self, run: Run, node: Any, state: AgentState) -> None:
        if isinstance(node, UserPromptNode):
            node = await run.next(node)
        if isinstance(node, ModelRequestNode):
            node = await run.next(node)
        if isinstance(node, CallToolsNode):
            state.progress.calls = await plan_calls(run, node.model_response, state, self.inventory)
            _save(run, state, run.all_messages())
            # Under "early", only the framework can tell whether an output cancels the calls.
            if state.progress.next_calls() and self.runner.agent.end_strategy != "early":
                return
        with suppress(_WantsTool):
            while not isinstance(node, ModelRequestNode | End):
                node = await run.next(node)
            state.progress.calls = []
            if isinstance(node, ModelRequestNode):
                _save(run, state, reports.followed_by(run.all_messages(), node.request))
            return
        if not state.progress.next_calls():
            raise RuntimeError("A call that was found to be invalid was then to be run.")


def _resume(progress: Progress, messages: list[ModelMessage]) -> Any:
    """The node to go on from. It leaves in `messages` those that come before that node."""
    if progress.calls:
        reply = messages[-1]
        if not isinstance(reply, ModelResponse):
            raise PermanentError("The reply with the open calls is no longer the last message.")
        outputs = reports.outputs_of(reply, progress.calls)
        stands = bool(outputs) and reports.went_as_asked(progress.calls)
        messages.append(reports.request_for(progress.calls, dropped=[] if stands else outputs))
        reports.collect(progress)
        if stands:
            results: dict[str, Any] = {part.tool_call_id: "skip" for part in reply.tool_calls}
            results |= {part.tool_call_id: ToolApproved() for part in outputs}
            return CallToolsNode(reply, tool_call_results=results)
    request = messages.pop()
    if not isinstance(request, ModelRequest):
        raise PermanentError("The last message must be the next request, and is a reply.")
    reports.count_retries(progress.tool_retries, request)
    return ModelRequestNode(request)


def _save(run: Run, state: AgentState, messages: list[ModelMessage]) -> None:
    progress = state.progress
    state.history, state.messages = [], stored.dump(messages)
    progress.run_id, progress.step = run.run_id, run.ctx.state.run_step
    progress.first_new_message = run.ctx.deps.new_message_index
    if (established := run.ctx.deps.established_tool_names) is not None:
        progress.first_tools = sorted(established)
    progress.output_retries = run.ctx.state.output_retries_used
    progress.usage, progress.queued = stored.dump_usage(run.usage), runs.queued_in(run)
