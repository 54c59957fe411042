import socket

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from perdure import END, START, Context, DefinitionError, Strategy
from perdure_strategies.graph.compiler import compile_strategy


class State(BaseModel):
    count: int = 0


def nothing(state):
    pass


async def later(*arguments):
    pass


def problems(strategy):
    with pytest.raises(DefinitionError) as caught:
        compile_strategy(strategy)
    return "\n".join(caught.value.problems)


def line(*names, state=State, **options):
    strategy = Strategy("line", state)
    for name in names:
        strategy.node(name=name, **options)(nothing)
    strategy.chain(START, *names, END)
    return strategy


def test_every_fault_of_a_definition_is_reported_at_once():
    class Inner(BaseModel):
        token: SecretStr

    class Unfit(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        inner: list[Inner]
        hidden: int = Field(default=0, exclude=True)
        connection: socket.socket | None = None

    strategy = Strategy("faulty", Unfit)
    for name in ("first", "first", "island", "ping", "pong"):
        strategy.node(name=name)(nothing)
    strategy.chain(START, "first", "ping", "pong", "ping")
    strategy.edge("island", END)
    strategy.edge("first", "nowhere", when=bool)
    found = problems(strategy)
    for expected in (
        "two nodes are named 'first'",
        "'island' cannot be reached",
        "'ping' has no way to END",
        "'nowhere' is not a node",
        "field 'inner.token' is a secret",
        "field 'hidden' has exclude=True",
        "field 'connection' has a type that JSON cannot hold",
    ):
        assert expected in found


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda s: s.edge("a", END), "'a' has 2 edges with no when="),
        (lambda s: s.edge("a", END, on="rejected"), "never has that outcome"),
        (lambda s: s.edge(nothing, END, when=bool), "function of several nodes"),
        (lambda s: s.edge(END, "a"), "out of END"),
        (lambda s: s.node(name="c")(lambda: None), "must take (state) or (state, ctx)"),
        (lambda s: s.node(name="a/b")(nothing), "not a valid name"),
        (lambda s: s.node(name="c", retries=-1)(nothing), "cannot be negative"),
        (lambda s: s.approval("c", question="?", show=["amount"]), "not a field of State"),
        (lambda s: s.approval("c", question="?", guards=["a"]), "which is not an effect"),
        (lambda s: s.approval("c", question="?", approvers=["ana"], quorum=2), "quorum"),
        (lambda s: s.approval("c", question="?", approvers=["ana", "Ana"], quorum=2), "quorum"),
        (lambda s: s.node(name="c", retry=2)(nothing), "'c' cannot take retry="),
        (lambda s: s.node(name="c", timeout="30s")(nothing), "timeout of 'c' must be seconds"),
        (lambda s: s.approval("c", question="?", answer=State, into="count"), "types differ"),
        (lambda s: s.node(name="c", timeout=None)(nothing), "timeout of 'c' must be seconds"),
        (lambda s: s.receive(State, name="c", timeout="1d")(max), "timeout of 'c' must be seconds"),
        (lambda s: s.node(name="c", retries=None)(nothing), "retries of 'c' must be a whole"),
        (lambda s: s.edge("a", END, on="failed"), 'on="failed" is not an outcome'),
        (lambda s: s.map("c", line(), over=list, into=later), "into of 'c' must be a plain"),
        (lambda s: s.map("c", line(), over=list, into=nothing), "into of 'c' must be a plain"),
        (lambda s: s.subgraph("c", line(), input=id, output=later), "output of 'c' must be a"),
        (lambda s: s.approval("c", question=later), "question of 'c' must be a plain"),
        (lambda s: s.subgraph("c", s), "contains itself"),
        (lambda s: s.parallel("c", "a"), "takes no edges"),
        (lambda s: s.migration(from_version=1), "Raise version="),
    ],
)
def test_a_fault_is_named(spoil, expected):
    strategy = line("a", "b")
    spoil(strategy)
    assert expected in problems(strategy)


def test_a_budget_is_not_a_bare_number():
    strategy = Strategy("thrifty", State, budget=1000)
    strategy.edge(START, END)
    assert "must be a Budget" in problems(strategy)


def test_a_nested_strategys_migration_names_only_its_own_nodes():
    inner = Strategy("inner", State, version=2)
    inner.edge(START, END)
    inner.migration(from_version=1, catch_up=["check_twice"])
    outer = Strategy("outer", State)
    outer.node(name="check_twice")(nothing)
    outer.chain(START, outer.subgraph("check", inner), "check_twice", END)
    assert "names 'check_twice', which is not a node" in problems(outer)


def test_dependencies_need_a_lifespan():
    strategy = Strategy("needy", State, deps=dict)
    strategy.edge(START, END)
    assert "no @lifespan" in problems(strategy)


def test_a_decorated_node_can_still_be_called():
    strategy = Strategy("plain", State, deps=int)

    @strategy.effect(idempotent=True)
    def add(state, ctx):
        state.count += ctx.deps

    state = State()
    add(state, Context(deps=5))
    assert state.count == 5


def fingerprint(strategy):
    return compile_strategy(strategy).manifest.fingerprint


def test_the_fingerprint_ignores_options_prose_and_class_names():
    class Renamed(BaseModel):
        """Words."""

        count: int = Field(default=7, description="More words.")

    assert fingerprint(line("a", "b")) == fingerprint(line("a", "b", state=Renamed, retries=9))


def test_the_fingerprint_sees_nodes_edges_state_and_nested_graphs():
    class Titled(BaseModel):
        count: int = 0
        title: str = ""

    def around(body):
        outer = Strategy("line", State)
        outer.chain(START, outer.subgraph("inner", body), END)
        return outer

    graphs = [line("a", "b"), line("b", "a"), line("a", "c"), line("a", "b", state=Titled)]
    graphs += [around(line("a")), around(line("b"))]
    assert len({fingerprint(graph) for graph in graphs}) == len(graphs)
