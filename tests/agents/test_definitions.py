"""What a model is told of a tool, and what is refused before any run starts."""

import socket
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from perdure_protocol.errors import DefinitionError, InvalidValue
from perdure_protocol.manifest import END, START
from perdure_strategies.agents.calls import Call
from perdure_strategies.agents.local_tools import LocalTool
from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.tools import MCPTools, ToolError, tool
from perdure_strategies.context import Context
from perdure_strategies.graph.compiler import compile_strategy
from perdure_strategies.strategy import Strategy


class Chat(BaseModel):
    messages: list[Message] = []
    notes: list[str] = []


@dataclass
class Deps:
    token: str


@tool
def search(
    query: str,
    state: Chat,
    ctx: Context[Deps],
    json: Literal["yes", "no"] = "no",
    limit: Annotated[int, Field(le=50)] = 10,
) -> str:
    """Searches the notes.

    Args:
        query: Words to look for.
    """
    return f"{query} {ctx.deps.token}"


@tool.effect(approval=True)
def refund(amount: int) -> None: ...


def manifest(model="m", **options):
    strategy = Strategy("chat", Chat)
    strategy.chain(START, strategy.agent("support", model=model, **options), END)
    return compile_strategy(strategy).manifest


def test_a_tools_schema_comes_from_its_signature_and_docstring():
    schema = LocalTool(search, Chat, Deps).schema
    assert schema.description == "Searches the notes."
    assert schema.json == {
        "type": "object",
        "additionalProperties": False,
        "required": ["query"],
        "properties": {
            "query": {"type": "string", "description": "Words to look for."},
            "json": {"type": "string", "enum": ["yes", "no"], "default": "no"},
            "limit": {"type": "integer", "maximum": 50, "default": 10},
        },
    }


@pytest.mark.parametrize("field", ["limit", "state", "ctx", "qeury"])
def test_a_model_can_set_only_a_tools_own_parameters_within_their_bounds(field):
    with pytest.raises(ToolError, match=f"field '{field}'"):
        LocalTool(search, Chat, Deps).prepare(
            Call(tool="search", arguments={"query": "a", field: 51}), Chat()
        )


def test_a_tool_can_still_be_called_in_a_unit_test():
    assert search("cats", Chat(), Context(deps=Deps("t"))) == "cats t"


@pytest.mark.parametrize("returned", ["a\ud800", {"raw": b"\xff"}, [object()], float("nan")])
def test_whatever_a_tool_returns_can_be_saved(returned):
    call = Call(tool="odd")
    call.finish(returned)
    assert Call.model_validate_json(call.model_dump_json()).result


def test_each_tool_is_a_node_named_after_it():
    kinds = {name: node.kind for name, node in manifest(tools=[search, refund]).nodes.items()}
    assert kinds["support/tools/search"] == "node"
    assert kinds["support/tools/refund"] == "effect"
    assert kinds["support/tools/refund.approval"] == "approval"


def test_prompts_and_the_order_of_tools_are_no_part_of_the_fingerprint():
    fingerprint = manifest(tools=[search, refund]).fingerprint
    assert manifest(tools=[refund, search], instructions="Be kind.").fingerprint == fingerprint
    assert manifest(tools=[search]).fingerprint != fingerprint


def test_every_fault_of_an_agent_is_reported_at_once():
    def bare(): ...

    @tool
    def live(connection: socket.socket): ...

    @tool.effect(undo=lambda order: None, editable=["price"])
    def pay(amount: int): ...

    strategy = Strategy("chat", Chat, deps=str)
    first = strategy.agent("a", model="m", tools=[bare, live, pay, refund, refund, search])
    second = strategy.agent("b", model="m", messages="notes")
    third = strategy.llm("c", model="m", prompt="Hi", output="title")
    strategy.chain(START, first, second, third, strategy.planner("d", model="m", goal="Win"), END)
    with pytest.raises(DefinitionError) as raised:
        compile_strategy(strategy)
    for problem in [
        "tool 'bare': mark it @tool",
        "tool 'live': a parameter has a type that JSON cannot hold",
        "in its undo, 'order' is not one of the tool's arguments",
        "editable= names price",
        "tool 'refund': that name is taken",
        "it takes Context[Deps], but the deps are str",
        "'notes' must be declared as list[Message]",
        "'title' is not a field of Chat",
        "'plan' is not a field of Chat",
    ]:
        assert problem in str(raised.value)


def pages():
    yield "The first page."


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tools": [tool.effect(pages)]}, "it yields"),
        ({"tools": [tool.effect(expires=60)(refund.function)]}, "expires= needs approval="),
        ({"history": 20}, "history must be a Window or a Summary"),
        ({"model": None}, "model must be a name or a Model"),
    ],
)
def test_what_an_agent_could_not_honour_is_refused(options, expected):
    with pytest.raises(DefinitionError, match=expected):
        manifest(**options)


@pytest.mark.parametrize(
    "decorator",
    [tool(approval=True), tool.effect(aproval=True), tool(expires=3)],
)
def test_an_option_that_would_be_ignored_is_refused(decorator):
    with pytest.raises(InvalidValue, match="cannot take"):
        decorator(refund.function)


def test_an_mcp_server_needs_one_way_to_reach_it():
    with pytest.raises(InvalidValue, match="either `command` or `url`"):
        MCPTools("files")
