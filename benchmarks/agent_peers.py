"""The loop of `agent_loops` in Temporal's integrations, over Chat Completions with no tracing."""

from contextlib import asynccontextmanager

import agents as openai_agents
import pydantic_ai
from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool
from temporalio.worker import Worker

from benchmarks.agent_loops import (
    INSTRUCTIONS,
    MINUTE,
    MODEL,
    OPENAI_AGENTS,
    PYDANTIC_AI,
    QUESTION,
    openai_client,
    square_tool,
)
from benchmarks.contenders import unique

square = activity.defn(square_tool(OPENAI_AGENTS))


@workflow.defn(sandboxed=False)
class PydanticLoop:
    agent: pydantic_ai.Agent

    @workflow.run
    async def run(self, question: str) -> str:
        return (await self.agent.run(question)).output


@workflow.defn(sandboxed=False)
class OpenAILoop:
    @workflow.run
    async def run(self, question: str) -> str:
        tools = [activity_as_tool(square, start_to_close_timeout=MINUTE)]
        agent = openai_agents.Agent("agent", instructions=INSTRUCTIONS, model=MODEL, tools=tools)
        # With the pinned openai, the plugin reads a plain string as a list of parts, and fails.
        message = {"role": "user", "content": [{"type": "input_text", "text": question}]}
        return (await openai_agents.Runner.run(agent, [message], max_turns=25)).final_output


@asynccontextmanager
async def _serving(client, loop, **options):
    queue = unique()
    async with Worker(client, task_queue=queue, workflows=[loop], **options):
        yield lambda run_id: client.execute_workflow(
            loop.run, QUESTION, id=run_id, task_queue=queue
        )


@asynccontextmanager
async def on_pydantic_ai(address, url):
    PydanticLoop.agent = pydantic_ai.Agent(
        OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=openai_client(url))),
        name="agent",
        instructions=INSTRUCTIONS,
        tools=[square_tool(PYDANTIC_AI)],
        capabilities=[TemporalDurability()],
    )
    client = await Client.connect(address, plugins=[PydanticAIPlugin()])
    async with _serving(client, PydanticLoop, plugins=[AgentPlugin(PydanticLoop.agent)]) as run:
        yield run


@asynccontextmanager
async def on_openai_agents(address, url):
    plugin = OpenAIAgentsPlugin(
        ModelActivityParameters(start_to_close_timeout=MINUTE),
        openai_agents.OpenAIProvider(openai_client=openai_client(url), use_responses=False),
        add_temporal_spans=False,
    )
    client = await Client.connect(address, plugins=[plugin])
    async with _serving(client, OpenAILoop, activities=[square]) as run:
        # The plugin installs a trace provider of its own, so this comes after it.
        openai_agents.set_tracing_disabled(True)
        openai_agents.set_trace_processors([])
        yield run
