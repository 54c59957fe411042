"""Has the SDK's runner make one request, and stops it before it acts on the reply."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import agents
from agents import Agent, ModelResponse, RunConfig, RunContextWrapper, RunHooks, Runner
from pydantic_core import to_jsonable_python

from perdure.adapters.openai_agents.calls import is_call
from perdure.adapters.openai_agents.runtime import Runtime
from perdure.adapters.openai_agents.state import AgentRun, Item, Progress
from perdure_protocol.errors import PermanentError
from perdure_strategies.context import Context, world_of


@dataclass
class Reply:
    items: list[Item]
    is_final: bool
    output: object


class _HasCalls(Exception):
    pass


class _Listener(RunHooks[Any]):
    """Passes on the hooks of a request, with the user's own agent in place of its copy."""

    def __init__(self, runtime: Runtime, agent: Agent[Any]) -> None:
        self._runtime, self._agent = runtime, agent
        self.items: list[Item] | None = None

    async def on_llm_start(
        self, context: object, agent: object, system_prompt: object, input_items: object
    ) -> None:
        await self._runtime.fire("on_llm_start", context, self._agent, system_prompt, input_items)

    async def on_llm_end(self, context: object, agent: object, response: ModelResponse) -> None:
        await self._runtime.fire("on_llm_end", context, self._agent, response)
        self.items = to_jsonable_python(response.to_input_items())
        if any(map(is_call, self.items or ())):
            raise _HasCalls


async def request(
    runtime: Runtime, state: AgentRun, wrapper: RunContextWrapper[Any], ctx: Context[Any]
) -> Reply:
    if world_of(ctx).offline:
        raise PermanentError("a replay does not ask a model")
    agent = runtime.roster.agents[state.agent]
    runtime.roster.check_unchanged(agent)
    listener = _Listener(runtime, agent)
    once, config = _for_one_request(agent, runtime.config(ctx), state.progress)
    items: Any = copy.deepcopy(state.items)  # A `call_model_input_filter` may change them.
    options: dict[str, Any] = {"context": wrapper, "hooks": listener, "run_config": config}
    try:
        if runtime.stream:
            output = await _shown(Runner.run_streamed(once, items, max_turns=1, **options), ctx)
        else:
            output = (await Runner.run(once, items, max_turns=1, **options)).final_output
        is_final = True
    except (_HasCalls, agents.MaxTurnsExceeded):  # The second, if it is neither answer nor call.
        if listener.items is None:
            raise
        output, is_final = None, False
    written = listener.items or []
    if config.reasoning_item_id_policy == "omit":
        for item in (item for item in written if item.get("type") == "reasoning"):
            item.pop("id", None)
    return Reply(written, is_final, output)


def _for_one_request(
    agent: Agent[Any], config: RunConfig, progress: Progress
) -> tuple[Agent[Any], RunConfig]:
    """The runner takes each request for a whole run. These copies lack what comes once in a run."""
    once = copy.copy(agent)
    once.hooks, once.input_guardrails, once.output_guardrails = None, [], []
    config = replace(
        config,
        input_guardrails=None,
        output_guardrails=None,
        tool_not_found_behavior="return_error_to_model",
    )
    if agent.reset_tool_choice and progress.used_tools:
        if agent.model_settings.tool_choice is not None:
            once.model_settings = replace(agent.model_settings, tool_choice=None)
        if config.model_settings is not None:
            config.model_settings = replace(config.model_settings, tool_choice=None)
    return once, config


async def _shown(result: agents.RunResultStreaming, ctx: Context[Any]) -> object:
    try:
        async for event in result.stream_events():
            if (
                event.type == "raw_response_event"
                and event.data.type == "response.output_text.delta"
            ):
                ctx.emit(event.data.delta)
    except BaseException:
        result.cancel()
        raise
    return result.final_output
