"""The nodes around the calls: `model` takes a turn, and `answer` may end the run on a result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import agents
from agents import Agent, AgentHookContext, FunctionTool, FunctionToolResult, RunContextWrapper

from perdure.adapters.calls import AdaptedCall
from perdure.adapters.openai_agents import calls, handoffs, tools
from perdure.adapters.openai_agents.parameters import Parameters
from perdure.adapters.openai_agents.request import request
from perdure.adapters.openai_agents.roster import may_stop_with_text, output_type_of, stops_at
from perdure.adapters.openai_agents.runtime import Runtime, holds, resolved
from perdure.adapters.openai_agents.state import AgentRun, Item
from perdure_protocol.errors import Fail, InvalidValue, PermanentError
from perdure_strategies.agents.agent import OutOfTurns
from perdure_strategies.agents.signature import loaded_as
from perdure_strategies.context import Context

_SECOND_HANDOFF = "Multiple handoffs detected, ignoring this one."


@dataclass
class Turns:
    runtime: Runtime

    async def model(self, state: AgentRun, ctx: Context[Any]) -> None:
        with self._step(state, ctx) as step:
            await step.take_turn()

    async def answer(self, state: AgentRun, ctx: Context[Any]) -> None:
        with self._step(state, ctx) as step:
            await step.answer_from_results()

    def may_answer(self, state: AgentRun) -> bool:
        agent = self.runtime.roster.agents[state.agent]
        return stops_at_tools(agent) and state.progress.handoff is None

    @contextmanager
    def _step(self, state: AgentRun, ctx: Context[Any]) -> Iterator["_Step"]:
        with self.runtime.contexts.lend(state, ctx) as wrapper:
            yield _Step(self.runtime, state, ctx, wrapper, self.runtime.config(ctx))
            state.progress.input_tokens = wrapper.usage.input_tokens
            state.progress.output_tokens = wrapper.usage.output_tokens


def stops_at_tools(agent: Agent[Any]) -> bool:
    return agent.tool_use_behavior != "run_llm_again"


@dataclass
class _Step:
    runtime: Runtime
    state: AgentRun
    ctx: Context[Any]
    wrapper: RunContextWrapper[Any]
    config: agents.RunConfig

    @property
    def agent(self) -> Agent[Any]:
        return self.runtime.roster.agents[self.state.agent]

    async def take_turn(self) -> None:
        state, progress, limit = self.state, self.state.progress, self.runtime.max_turns
        if progress.finished or (state.items and progress.turns == 0):
            raise Fail("Its input is an earlier run's state. Give that run's `items` as `history`.")
        if limit is not None and progress.turns >= limit:
            raise OutOfTurns(
                f"Agent '{state.agent}' has not finished in {limit} turns. Raise max_turns and "
                "redeploy, or roll the run back."
            )
        if progress.turns == 0:
            await self._begin()
        has_changed = await handoffs.take(self.runtime.roster, state, self.wrapper, self.config)
        if progress.turns == 0 or has_changed:
            await self._fire("on_agent_start")
        reply = await request(self.runtime, state, self.wrapper, self.ctx)
        items = list(calls.without_repeats(reply.items, progress))
        progress.turns, progress.reply_at = progress.turns + 1, len(state.items)
        state.add(items)
        progress.used_tools |= any(str(item.get("type")).endswith("_call") for item in items)
        progress.one_by_one = self.wrapper.context is not None
        await self._open([item for item in items if calls.is_call(item)])
        if reply.is_final:
            await self._finish(reply.output)

    async def _begin(self) -> None:
        """Input guardrails all pass before the first request, so also before any effect."""
        state, prompt = self.state, self.state.prompt
        state.add(state.history)
        state.add([handoffs.as_item(prompt)] if isinstance(prompt, str) else prompt)
        state.progress.given = len(state.items)
        given: Any = list(state.items) if state.history else prompt
        for guardrail in [*self.agent.input_guardrails, *(self.config.input_guardrails or ())]:
            if (await guardrail.run(self.agent, given, self.wrapper)).output.tripwire_triggered:
                raise Fail(f"Input guardrail '{guardrail.get_name()}' tripped.")

    async def _finish(self, output: object) -> None:
        await self._fire("on_agent_end", output)
        for guardrail in [*self.agent.output_guardrails, *(self.config.output_guardrails or ())]:
            if (await guardrail.run(self.wrapper, self.agent, output)).output.tripwire_triggered:
                raise Fail(f"Output guardrail '{guardrail.get_name()}' tripped.")
        self.state.output, self.state.progress.finished = output, True

    async def _fire(self, event: str, *more: object) -> None:
        given: Any = self.state.items[: self.state.progress.given]
        context = AgentHookContext(self.wrapper.context, self.wrapper.usage, given)
        await self.runtime.fire(event, context, self.agent, *more)

    # Calls

    async def _open(self, wanted: list[Item]) -> None:
        """A call that cannot run gets its error now, so that nobody is asked to approve it."""
        progress, ways = self.state.progress, self.runtime.roster.ways[self.state.agent]
        progress.calls = []
        offered = await self._offered() if wanted else {}
        for item in wanted:
            name, arguments = item["name"], calls.arguments_of(item)
            call = AdaptedCall.of(name, arguments or {}, item["call_id"])
            way = ways.get(name)
            if way and await holds(way.handoff.is_enabled, self.wrapper, self.agent):
                call.hands_off = progress.handoff is None
                call.error = None if call.hands_off else _SECOND_HANDOFF
            elif name in offered:
                await self._prepare(call, offered[name], is_json=arguments is not None)
            else:
                call.error = tools.not_found(name)
            progress.calls.append(call)

    async def _offered(self) -> dict[str, FunctionTool]:
        found = await self.agent.get_all_tools(self.wrapper)
        return {tool.name: tool for tool in found if isinstance(tool, FunctionTool)}

    async def _prepare(self, call: AdaptedCall, tool: FunctionTool, *, is_json: bool) -> None:
        node = self._node_of(tool)
        try:
            if not is_json:
                raise ValueError("expected a JSON object")
            read = Parameters(tool).read(call.arguments)
        except Exception as error:
            context = calls.tool_context(self.wrapper, self.agent, tool, self.config, call.id, {})
            call.error = await tools.invalid(tool, context, error)
            return
        # A rule cannot judge arguments that the tool will get in another form, such as "5" for 5.
        if callable(tool.needs_approval) and read == call.arguments:
            call.needs_approval = await holds(tool.needs_approval, self.wrapper, read, call.id)
        elif node is None:
            call.needs_approval = bool(tool.needs_approval)
        call.fill(self.runtime.arguments.get(node or ""))

    def _node_of(self, tool: FunctionTool) -> str | None:
        """None for a tool of an MCP server."""
        roster = self.runtime.roster
        if (node := roster.node_of(self.agent.name, tool.name)) and roster.tools[node] is tool:
            return node
        if node or tool.name in (*roster.tools, *roster.handoff_names):
            raise PermanentError(f"An MCP server's tool and another are both named '{tool.name}'.")
        return None

    # A result as the answer

    async def answer_from_results(self) -> None:
        behavior, kind = self.agent.tool_use_behavior, output_type_of(self.agent)
        known = {tool.name: tool for tool in self.agent.tools if isinstance(tool, FunctionTool)}
        served = await self._offered() if self.agent.mcp_servers else {}
        ended = [
            (tool, call)
            for call in self.state.progress.calls
            if (tool := known.get(call.tool) or served.get(call.tool))
        ]
        if callable(behavior):
            results = [FunctionToolResult(tool, _result(tool, call), None) for tool, call in ended]
            verdict = await resolved(behavior(self.wrapper, results))
            if results and verdict.is_final_output:
                output = verdict.final_output
                await self._finish(str(output) if kind is str else output)
            return
        for tool, call in ended:
            if not stops_at(self.agent, tool):
                continue
            if kind is str:
                await self._finish(str(call.native["output"]))
            elif call.error is None:  # An error has no such type, so the model is asked again.
                await self._finish_with(call, kind)
            return

    async def _finish_with(self, call: AdaptedCall, kind: Any) -> None:
        try:
            output = loaded_as(kind, call.result)
        except InvalidValue:  # The SDK does not hold a tool's result to the output's type.
            if not may_stop_with_text(self.agent):
                return
            output = call.text
        await self._finish(output)


def _result(tool: FunctionTool, call: AdaptedCall) -> object:
    return Parameters(tool).restored(call.result) if call.error is None else call.error
