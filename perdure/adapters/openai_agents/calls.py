"""Turns a model's reply into calls, and their outcomes into items for the model."""

import json
import re
from collections.abc import Iterator
from typing import Any

from agents import Agent, FunctionTool, ModelBehaviorError, RunConfig, RunContextWrapper
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from perdure.adapters import unrecorded
from perdure.adapters.calls import AdaptedCall
from perdure.adapters.openai_agents.roster import Roster
from perdure.adapters.openai_agents.state import AgentRun, Item, Progress
from perdure_protocol.errors import Fail
from perdure_protocol.records import digest
from perdure_strategies.context import Context

TRIPPED = "tripped"
"""The key in a call's `native` under which a guardrail gives its reason to end the run."""


def without_repeats(reply: list[Item], progress: Progress) -> Iterator[Item]:
    """Leaves out each call that the model has made before under the same id, as the SDK does."""
    reasoning: list[Item] = []  # The API refuses reasoning without the item that it led to.
    for item in reply:
        if item.get("type") == "reasoning":
            reasoning.append(item)
            continue
        if not (is_call(item) and _is_repeat(item, progress)):
            yield from (*reasoning, item)
        reasoning = []
    yield from reasoning


def _is_repeat(item: Item, progress: Progress) -> bool:
    arguments = arguments_of(item)
    written = item["arguments"] if arguments is None else json.dumps(arguments, sort_keys=True)
    name, mark = item["call_id"], digest(item["name"], written)[:12]
    if not name or progress.seen.get(name, mark) != mark:
        raise ModelBehaviorError(f"The model's call of '{item['name']}' has no id of its own.")
    is_repeat, progress.seen[name] = name in progress.seen, mark
    return is_repeat


def is_call(item: Item) -> bool:
    return item.get("type") == "function_call"


def arguments_of(item: Item) -> dict[str, Any] | None:
    """None unless they are a JSON object."""
    try:
        arguments = json.loads(item["arguments"] or "{}")
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def due(roster: Roster, state: AgentRun) -> list[AdaptedCall]:
    """They go without their ids, so that a kept outcome matches a call that is made again."""
    return [
        call.model_copy(
            update={"id": "", "tool": roster.node_of(state.agent, call.tool) or call.tool}
        )
        for call in state.progress.due
    ]


def id_of(ctx: Context[Any]) -> str:
    """The id of the call that is running."""
    state: AgentRun = ctx.outer
    return state.progress.due[int(re.findall(r"\[(\d+)\]", ctx.node)[-1])].id


def as_native(name: str, id: str, arguments: dict[str, Any]) -> ResponseFunctionToolCall:
    text = json.dumps(arguments)
    return ResponseFunctionToolCall(type="function_call", name=name, call_id=id, arguments=text)


def tool_context(
    wrapper: RunContextWrapper[Any],
    agent: Agent[Any],
    tool: FunctionTool,
    config: RunConfig,
    id: str,
    arguments: dict[str, Any],
) -> ToolContext[Any]:
    call = as_native(tool.name, id, arguments)
    return ToolContext.from_agent_context(wrapper, id, call, agent, run_config=config)


def gather(roster: Roster, state: AgentRun, finished: list[AdaptedCall]) -> None:
    """Takes the outcomes of the calls that were due. After the last, it adds them to the items."""
    progress = state.progress
    for held, call in zip(progress.due, finished, strict=True):
        if call.native and TRIPPED in call.native:
            raise Fail(call.native[TRIPPED])
        held.tool = roster.tools[call.tool].name if call.tool in roster.tools else call.tool
        held.error = call.why_not_run
        held.result = call.result if held.error is None else None
        held.native = {"output": _output(call)}
        held.hands_off &= held.error is None
        if progress.one_by_one and call.tool not in roster.handoff_names:
            unrecorded.note(call, progress.unrecorded, "context")
        if held.hands_off and (way := roster.ways[state.agent].get(call.tool)):
            state.next_agent = way.target.name
    if not progress.due:
        state.add(output_item(c.id, c.native["output"]) for c in progress.calls if not c.hands_off)


def output_item(id: str, output: object) -> Item:
    return {"call_id": id, "output": output, "type": "function_call_output"}


def _output(call: AdaptedCall) -> object:
    if call.native is None:  # It did not run, or else a person or `reconcile` gave its result.
        return call.why_not_run or call.report()
    output = call.native["output"]
    if not call.was_edited:
        return output
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    note = f"A reviewer changed this call's arguments to {arguments}.\n"
    return (
        note + output
        if isinstance(output, str)
        else [{"type": "input_text", "text": note}, *output]
    )
