"""What cannot be kept safe is refused when the strategy is defined."""

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, Tool, ToolDefinition
from pydantic_ai.agent import WrapperAgent
from pydantic_ai.capabilities import HandleDeferredToolCalls, NativeTool
from pydantic_ai.durable_exec.temporal import TemporalDurability
from pydantic_ai.native_tools import MCPServerTool
from pydantic_ai.output import PendingModelResponse
from pydantic_ai.toolsets import ExternalToolset

from perdure import DefinitionError
from perdure.adapters import from_pydantic_ai
from tests.adapters.pydantic_ai_agents.scripts import agent_with


def refund(cents: int) -> str:
    return "re_1"


class Granted(BaseModel):
    reason: str


class Denied(Granted):
    pass


def having(capability):
    return agent_with(name="desk", capabilities=[capability])


def delegating(*, as_output=False):
    clerk = agent_with(refund)

    async def ask_clerk(question: str) -> str:
        return (await clerk.run(question)).output

    return agent_with(output_type=ask_clerk) if as_output else agent_with(ask_clerk)


def providers_server():
    return having(NativeTool(MCPServerTool(id="crm", url="http://127.0.0.1/unused")))


REFUSED = {
    "not a WrapperAgent": (lambda: WrapperAgent(agent_with()), {}),
    "has no model": (Agent, {}),
    "'refnud' is no tool of the agent. Did you mean 'refund'": (
        lambda: agent_with(refund),
        {"effects": ["refnud"]},
    ),
    "'look' is no tool": (lambda: agent_with(refund), {"read_only": ["look"]}),
    "cannot take tools=": (agent_with, {"tools": []}),
    "named 'declined', which is taken": (lambda: agent_with(Tool(refund, name="declined")), {}),
    "in its undo, 'amount' is not one": (
        lambda: agent_with(refund),
        {"effects": {"refund": {"undo": lambda amount: None}}},
    ),
    "output function 'refund' runs in the `model` node": (
        lambda: agent_with(output_type=refund),
        {},
    ),
    "'ask_clerk' is read_only, and uses an agent that has 'refund'": (
        delegating,
        {"read_only": ["ask_clerk"]},
    ),
    "uses an agent that has 'refund'": (
        lambda: delegating(as_output=True),
        {"read_only": ["ask_clerk"]},
    ),
    "provider calls MCP server 'crm'": (providers_server, {}),
    "ExternalToolset .* 'beep'": (
        lambda: agent_with(toolsets=[ExternalToolset([ToolDefinition(name="beep")])]),
        {},
    ),
    "HandleDeferredToolCalls": (lambda: having(HandleDeferredToolCalls(lambda *_: None)), {}),
    "Granted and Denied have the same": (lambda: agent_with(output_type=Granted | Denied), {}),
    "TemporalDurability is for another": (lambda: having(TemporalDurability()), {}),
    "PendingModelResponse": (lambda: agent_with(output_type=[str, PendingModelResponse]), {}),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_it_is_refused_by_name(problem):
    build, options = REFUSED[problem]
    with pytest.raises(DefinitionError, match=problem):
        from_pydantic_ai("desk", build(), **options)


def test_the_mend_that_a_refusal_gives_is_accepted():
    from_pydantic_ai("desk", delegating())
    from_pydantic_ai("desk", delegating(), read_only=["ask_clerk", "refund"])
    from_pydantic_ai("desk", agent_with(output_type=refund), read_only=["refund"])
    from_pydantic_ai("desk", providers_server(), read_only=["crm"])
    from_pydantic_ai("desk", Agent(), model="openai-chat:stand-in")
