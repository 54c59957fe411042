"""Takes a handoff, in two parts.

Its `on_handoff` may act on the world, so it runs as a call of its own. Its input filter may not, so
that runs with the next request, and also after a handoff that a person has resolved.
"""

import json
from dataclasses import dataclass
from typing import Any

import agents
from agents import (
    Agent,
    HandoffInputData,
    ModelBehaviorError,
    RunConfig,
    RunContextWrapper,
    RunItem,
)
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseReasoningItem,
)
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from perdure.adapters.calls import AdaptedCall
from perdure.adapters.gate import Gate
from perdure.adapters.openai_agents import calls, tools
from perdure.adapters.openai_agents.roster import Roster, Way
from perdure.adapters.openai_agents.runtime import Runtime, resolved
from perdure.adapters.openai_agents.state import AgentRun, Item
from perdure.adapters.options import EffectOptions
from perdure_protocol.errors import PermanentError
from perdure_strategies.context import Context


@dataclass
class HandoffNode:
    runtime: Runtime
    name: str
    effect: EffectOptions | None

    async def run(self, call: AdaptedCall, ctx: Context[Any]) -> None:
        call.tool, roster = self.name, self.runtime.roster  # A migration may have renamed it.
        source = roster.agents[ctx.outer.agent]
        with Gate(self.effect) as gate, tools.lent(self.runtime, call, ctx) as wrapper:
            if (way := roster.ways[source.name].get(self.name)) is None:
                call.error = tools.not_found(self.name)
                return
            call.error = await _invoke(way, json.dumps(call.arguments), wrapper, gate)
            if call.error is None:
                await self.runtime.hooks.on_handoff(wrapper, source, way.target)
                if source.hooks is not None:
                    await source.hooks.on_handoff(wrapper, way.target, source)
                call.finish(None)


async def _invoke(way: Way, given: str, wrapper: RunContextWrapper[Any], gate: Gate) -> str | None:
    """Returns the text of an error that the model may be told, if there is one."""
    as_text = way.handoff.failure_error_function
    try:  # Checked first, so that any later error is known to be the callback's own.
        if way.input_type is not None:
            way.input_type.validate_json(given, strict=True)
    except ValidationError as cause:
        invalid = ModelBehaviorError(f"Invalid input for {way.handoff.tool_name}: {cause}")
        return await resolved(as_text(wrapper, invalid)) if as_text else str(invalid)
    try:
        with gate.call():
            target = await way.handoff.on_invoke_handoff(wrapper, given)
    except Exception as error:  # The gate lets through only those that leave no doubt.
        if as_text is None:
            raise
        return await resolved(as_text(wrapper, error))
    if target is not way.target:
        raise PermanentError(f"it led to another agent than its own, '{way.target.name}'")
    return None


async def take(
    roster: Roster, state: AgentRun, wrapper: RunContextWrapper[Any], config: RunConfig
) -> bool:
    """Gives the turn to the agent that the last reply handed off to, if there is one."""
    progress, source = state.progress, roster.agents[state.agent]
    if (call := progress.handoff) is None:
        return False
    target, state.next_agent = state.next_agent, None
    ways = {
        name: way for name, way in roster.ways[source.name].items() if way.target.name == target
    }
    # If a deploy has renamed the agent, then it has renamed the handoff too.
    if (way := ways.get(call.tool) or next(iter(ways.values()), None)) is None:
        state.add([calls.output_item(call.id, tools.not_found(call.tool))])
        return False
    state.add([calls.output_item(call.id, way.handoff.get_transfer_message(way.target))])
    if filtered := await _filtered(roster, state, way, wrapper, config):
        given = filtered.input_history
        history = [as_item(given)] if isinstance(given, str) else list(given)
        last = filtered.new_items if filtered.input_items is None else filtered.input_items
        written = [each.to_input_item() for each in (*filtered.pre_handoff_items, *last)]
        state.items, progress.shapes, progress.given = [], [], len(history)
        state.add(to_jsonable_python([*history, *written]))
    progress.others_used_tools = sorted({*progress.others_used_tools, source.name})
    progress.used_tools = way.target.name in progress.others_used_tools
    state.agent = way.target.name
    return True


def as_item(prompt: str) -> Item:
    return {"content": prompt, "role": "user"}


async def _filtered(
    roster: Roster, state: AgentRun, way: Way, wrapper: RunContextWrapper[Any], config: RunConfig
) -> HandoffInputData | None:
    keep = way.handoff.input_filter or config.handoff_input_filter
    nests = way.handoff.nest_handoff_history
    if not (keep or (config.nest_handoff_history if nests is None else nests)):
        return None
    given, reply = state.progress.given, state.progress.reply_at
    is_text = isinstance(state.prompt, str) and state.items[:given] == [as_item(state.prompt)]
    history: Any = state.prompt if is_text else tuple(state.items[:given])
    written = _run_items(roster, state, way)
    data = HandoffInputData(history, written[: reply - given], written[reply - given :], wrapper)
    if keep:
        return await resolved(keep(data))
    return agents.nest_handoff_history(data, history_mapper=config.handoff_history_mapper)


def _run_items(roster: Roster, state: AgentRun, way: Way) -> tuple[RunItem, ...]:
    """What the agents have written, in the classes by which a filter tells the items apart."""
    agent: Agent[Any] = roster.agents[state.agent]
    written = state.items[state.progress.given :]
    names = {*roster.handoff_names, *(call.tool for call in state.progress.calls if call.hands_off)}
    handoffs = {
        item["call_id"] for item in written if calls.is_call(item) and item["name"] in names
    }

    def as_run_item(item: Any) -> RunItem:
        kind, hands_off = item.get("type"), item.get("call_id") in handoffs
        if kind == "message":
            return agents.MessageOutputItem(agent, ResponseOutputMessage.model_construct(**item))
        if kind == "reasoning":
            return agents.ReasoningItem(agent, ResponseReasoningItem.model_construct(**item))
        if kind == "function_call":
            cls = agents.HandoffCallItem if hands_off else agents.ToolCallItem
            return cls(agent, ResponseFunctionToolCall.model_construct(**item))
        if kind == "function_call_output" and hands_off:
            return agents.HandoffOutputItem(agent, item, agent, way.target)
        if kind == "function_call_output":
            return agents.ToolCallOutputItem(agent, item, item["output"])
        if kind == "compaction":
            return agents.CompactionItem(agent, item)
        return agents.ToolCallItem(agent, item)  # It comes from a hosted tool.

    return tuple(map(as_run_item, written))
