"""Runs one call of a function tool or an MCP tool, with its guardrails and hooks.

The SDK's runner has no part in it, so nothing can call the tool a second time.
"""

import copy
import json
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import agents
from agents import Agent, FunctionTool, ItemHelpers, ModelBehaviorError, RunContextWrapper
from agents.tool import (
    invoke_function_tool,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from perdure.adapters import unrecorded
from perdure.adapters.calls import AdaptedCall
from perdure.adapters.gate import Gate
from perdure.adapters.openai_agents import calls, refusals
from perdure.adapters.openai_agents.parameters import Parameters
from perdure.adapters.openai_agents.runtime import Runtime, holds
from perdure.adapters.options import EffectOptions
from perdure_protocol.errors import PermanentError
from perdure_strategies.agents.writes import Writes
from perdure_strategies.context import Context, world_of


@contextmanager
def lent(
    runtime: Runtime, call: AdaptedCall, ctx: Context[Any]
) -> Iterator[RunContextWrapper[Any]]:
    """The context for one call. What the call changes in it travels with its outcome."""
    writes = Writes(call.tool, ["context"], ctx)
    with runtime.contexts.lend(ctx.outer, ctx) as wrapper:
        yield wrapper
    call.keep(writes.change())


def not_found(name: str) -> str:
    return f"Tool '{name}' not found."


async def invalid(tool: FunctionTool, context: ToolContext[Any], why: object) -> str:
    """What the model is told of arguments that do not fit."""
    error = ModelBehaviorError(f"Invalid JSON input for tool {tool.name}: {why}")
    return await _as_text(tool, context, error) or str(error)


def _as_text(
    tool: FunctionTool, context: ToolContext[Any], error: Exception
) -> Awaitable[str | None]:
    return maybe_invoke_function_tool_failure_error_function(
        function_tool=tool, context=context, error=error
    )


@dataclass
class ToolNode:
    runtime: Runtime
    name: str | None
    """None for the node that takes every tool of an MCP server which has no node of its own."""
    effect: EffectOptions | None

    async def run(self, call: AdaptedCall, ctx: Context[Any]) -> None:
        call.tool = self.name or call.tool  # A migration may have renamed it.
        roster = self.runtime.roster
        agent = roster.owners.get(self.name or "") or roster.agents[ctx.outer.agent]
        with Gate(self.effect) as gate, lent(self.runtime, call, ctx) as wrapper:
            if (tool := await self._find(call.tool, agent, wrapper, ctx)) is None:
                call.error = not_found(getattr(roster.tools.get(call.tool), "name", call.tool))
                return
            if (given := call.for_tool(self.runtime.arguments.get(call.tool), self.effect)) is None:
                return
            unrecorded.refuse_repeat(call, ctx.outer.progress.unrecorded, "context", ctx.run_id)
            config, id = self.runtime.config(ctx), calls.id_of(ctx)
            context = calls.tool_context(wrapper, agent, tool, config, id, given)
            with suppress(_Stopped):
                await _Attempt(self.runtime, agent, tool, context, call, gate).run()

    async def _find(
        self, name: str, agent: Agent[Any], wrapper: RunContextWrapper[Any], ctx: Context[Any]
    ) -> FunctionTool | None:
        """The agent's tool, if it is still on offer."""
        tool = self.runtime.roster.tools.get(name) if self.name else None
        if world_of(ctx).offline and (tool is None or _may_ask_a_model(tool)):
            raise PermanentError("a replay does not run it, since it may reach a model or a server")
        if tool is not None:
            return tool if await holds(tool.is_enabled, wrapper, agent) else None
        if self.name is None and not self.runtime.roster.has_servers:
            return None
        served = await agent.get_mcp_tools(wrapper)
        return next((t for t in served if isinstance(t, FunctionTool) and t.name == name), None)


def _may_ask_a_model(tool: FunctionTool) -> bool:
    guarded = tool.tool_input_guardrails or tool.tool_output_guardrails
    return bool(guarded) or refusals.is_agent(tool)


class _Stopped(Exception):
    """A guardrail has tripped, which the call has recorded."""


@dataclass
class _Attempt:
    runtime: Runtime
    agent: Agent[Any]
    tool: FunctionTool
    context: ToolContext[Any]
    call: AdaptedCall
    gate: Gate

    async def run(self) -> None:
        context, agent, tool = self.context, self.agent, self.tool
        before = agents.ToolInputGuardrailData(context, agent)
        if (message := await self._guard(tool.tool_input_guardrails, before)) is not None:
            self.call.error = message
            return
        await self.runtime.fire("on_tool_start", context, agent, tool)
        output = await self._output()
        if self.call.error is None:  # Its undo needs this, whatever a guardrail makes of it.
            self.call.finish(output)
        after = agents.ToolOutputGuardrailData(context, agent, output)
        if (message := await self._guard(tool.tool_output_guardrails, after)) is not None:
            output = self.call.error = message
        schema = tool.output_json_schema if self.call.error is None else None
        assert context.tool_call is not None
        item = ItemHelpers.tool_call_output_item(
            context.tool_call, output, output_json_schema=schema
        )
        self.call.native = {"output": _storable(item["output"])}
        await self.runtime.fire("on_tool_end", context, agent, tool, output)

    async def _guard(self, guardrails: list[Any] | None, data: object) -> str | None:
        """The text that a guardrail gives the model in place of the result, if one does."""
        for guardrail in guardrails or ():
            behavior = (await guardrail.run(data)).behavior
            if behavior["type"] != "allow" and not self.gate.is_effect:
                self.call.result, self.call.images = None, []
            if behavior["type"] == "reject_content":
                return str(behavior["message"])
            if behavior["type"] == "raise_exception":  # The run fails once the call is recorded.
                reason = f"Guardrail '{guardrail.get_name()}' of tool '{self.tool.name}' tripped."
                self.call.error, self.call.native = reason, {calls.TRIPPED: reason}
                raise _Stopped
        return None

    async def _output(self) -> object:
        """What the tool returns, or else the text of an error that the model may be told."""
        try:  # Checked first, so that any later error is known to be the function's own.
            Parameters(self.tool).read(json.loads(self.context.tool_arguments))
        except Exception as error:
            self.call.error = await invalid(self.tool, self.context, error)
            return self.call.error
        try:
            with self.gate.call():
                return await self._invoke()
        except Exception as error:  # The gate lets through only those that leave no doubt.
            if (text := await _as_text(self.tool, self.context, error)) is None:
                raise
            self.call.error = text
            return text

    async def _invoke(self) -> object:
        bare = set_function_tool_failure_error_function(copy.copy(self.tool), None)
        context = copy.copy(self.context)
        if self.gate.is_effect and context.run_config:
            bare.timeout_behavior = "raise_exception"
            context.run_config = replace(context.run_config, tool_error_formatter=self._inner_error)
        output = await invoke_function_tool(
            function_tool=bare, context=context, arguments=context.tool_arguments
        )
        if output is None and refusals.is_agent(self.tool):
            raise PermanentError("its agent has a tool that needs approval. Hand off to it instead")
        return output

    def _inner_error(self, about: agents.ToolErrorFormatterArgs[Any]) -> None:
        """An effect has called another tool, whose error the SDK is about to turn into text."""
        if about.kind == "tool_exception" and about.error:
            raise self.gate.stop(about.error)


def _storable(output: Any) -> Any:
    """Text may hold half of a surrogate pair, which must not cost an effect its outcome."""
    return output.encode(errors="replace").decode() if isinstance(output, str) else output
