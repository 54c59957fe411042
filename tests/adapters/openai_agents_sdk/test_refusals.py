import threading
from dataclasses import dataclass

import agents
import pytest
from agents import Handoff, HostedMCPTool, RunConfig, ToolExecutionConfig
from agents.mcp import MCPServerStdio
from agents.sandbox import SandboxAgent
from pydantic import BaseModel

from perdure import DefinitionError
from perdure.adapters import from_openai_agents
from tests.adapters.openai_agents_sdk.scripts import GO, desk, paying, start


@dataclass
class Live:
    thread: threading.Thread


class Granted(BaseModel):
    reason: str


class Denied(BaseModel):
    reason: str


def hosted(approval):
    config = {"type": "mcp", "server_label": "crm", "require_approval": approval}
    return desk(HostedMCPTool(config | {"server_url": "http://127.0.0.1/mcp"}))


async def choose(context, arguments):
    return desk(name="Anyone")


REFUND = paying([])
EARLY = ToolExecutionConfig(pre_approval_tool_input_guardrails=True)
RETRYING = MCPServerStdio({"command": "true"}, name="crm", max_retry_attempts=2)
CASES = [
    ("not an agent", {}, "needs an agents.Agent"),
    (desk(REFUND), {"effects": ["refnd"]}, "Did you mean 'refund'"),
    (desk(REFUND), {"read_only": ["lookup"]}, "'lookup' is no function tool"),
    (desk(REFUND, paying([])), {}, "two tools or handoffs are named 'refund'"),
    (desk(handoffs=[desk()]), {}, "two agents are named 'Desk'"),
    (
        desk(handoffs=[Handoff("pass_on", "", {}, choose, "Anyone")]),
        {},
        "'pass_on' picks its agent",
    ),
    (desk(desk(REFUND, name="Clerk").as_tool("clerk", "")), {}, "tool 'clerk' is an agent"),
    (desk(paying([], defer_loading=True)), {}, "'refund' has a namespace, defer_loading"),
    (desk(agents.LocalShellTool(print)), {}, "has a LocalShellTool"),
    (desk(agents.ShellTool(executor=print)), {}, "has a ShellTool"),
    (desk(agents.ComputerTool(print)), {}, "has a ComputerTool"),
    (hosted("never"), {}, "HostedMCPTool 'crm' acts inside a model request"),
    (hosted("always"), {"read_only": ["crm"]}, "HostedMCPTool 'crm'"),
    (desk(mcp_servers=[RETRYING]), {}, "'crm' has max_retry_attempts"),
    (SandboxAgent(name="Coder"), {}, "'Coder' is a SandboxAgent"),
    (desk(), {"session": object()}, "session= keeps the conversation"),
    (desk(), {"conversation_id": "conv_1"}, "conversation_id= keeps the conversation"),
    (desk(), {"error_handlers": {}}, "cannot take error_handlers="),
    (desk(), {"run_config": {}}, "must be an agents.RunConfig"),
    (
        desk(),
        {"run_config": RunConfig(run_handoff_input_guardrails=True)},
        "cannot set run_handoff",
    ),
    (desk(), {"run_config": RunConfig(sandbox={})}, "cannot set sandbox"),
    (desk(), {"run_config": RunConfig(tool_execution=EARLY)}, "cannot set pre_approval"),
    (desk(output_type=Granted, handoffs=[desk(name="B", output_type=Denied)]), {}, "same fields"),
    (desk(), {"max_turns": 0}, "max_turns must be 1 or more"),
    (desk(), {"context": Live}, "context=, or an output_type, cannot be JSON"),
]


@pytest.mark.parametrize(("agent", "options", "cause"), CASES, ids=[case[2] for case in CASES])
def test_it_is_refused_when_it_is_defined(agent, options, cause):
    with pytest.raises(DefinitionError, match=cause):
        from_openai_agents("desk", agent, **options)


async def test_hosted_tools_that_only_read_are_sent(harness, model):
    agent = hosted("never")
    agent.tools.append(agents.WebSearchTool())
    await (await start(harness, agent, read_only=["crm"])).result()
    assert [tool["type"] for tool in model.requests[0].body["tools"]] == ["mcp", "web_search"]


async def test_a_tool_that_is_added_later_blocks_the_run(harness, model):
    strategy = from_openai_agents("desk", agent := desk())
    agent.tools.append(agents.LocalShellTool(print))
    run = await harness.start(strategy, GO)
    assert "after from_openai_agents" in (await run.wait()).reason and model.requests == []


async def test_an_earlier_runs_state_is_no_input(harness):
    earlier = (await (await start(harness, desk())).result()).model_dump()
    for given in (earlier | {"prompt": "More."}, GO | {"items": earlier["items"]}):
        assert "as `history`" in (await (await start(harness, desk(), given)).wait()).reason
