"""Each way by which a value comes into a run validates it once, and nothing else again."""

import json
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, PlainSerializer, SecretStr, create_model

from perdure import END, START, Concept, Strategy
from tests.strategies.test_validators import Fee, Line


class Order(BaseModel):
    cents: Fee
    tip: Fee = 0
    line: Line | None = None


def shop(version=1, **approval):
    strategy, paid = Strategy("shop", Order, version=version), []

    @strategy.effect(undo=lambda order: None)
    def pay(order, ctx):
        paid.append((order.model_copy(), ctx.decision.answer))

    ok = strategy.approval("ok", question="Pay?", editable=["tip", "line"], **approval)
    strategy.chain(START, ok, pay, END)
    return strategy, paid


async def waiting(harness, strategy, given=None):
    run = await harness.start(strategy, given or Order(cents=100))
    assert (await run.wait()).status == "waiting"
    return run


@pytest.mark.parametrize("by_name", [False, True])
async def test_an_input_as_json(harness, by_name):
    harness.deploy(strategy := shop()[0])
    run = await waiting(harness, "shop" if by_name else strategy, {"cents": 100})
    assert dict(await run.state())["cents"] == 110


@pytest.mark.parametrize("line", [{"cents": 5}, Line(cents=5)])
@pytest.mark.parametrize("way", ["edit", "rollback", "fork"])
async def test_a_change_as_json_or_as_a_model(harness, way, line):
    strategy, paid = shop()
    run = await waiting(harness, strategy)
    if way == "rollback":
        await run.rollback(0, set={"line": line})
    elif way == "fork":
        run = await run.fork(0, id="copy", set={"line": line})
        await run.resume()
    await run.wait()
    await run.approve(edit={"line": line} if way == "edit" else None)
    await run.result()
    assert [(order.cents, order.line.cents) for order, _ in paid] == [(110, 15)]


async def test_a_fork_whose_values_a_validator_refuses_runs_nothing(harness):
    run = await waiting(harness, shop()[0])
    fork = await run.fork(0, id="copy", set={"tip": -1})
    await fork.resume()
    status = await fork.wait()
    assert (status.status, status.approvals) == ("blocked", [])
    assert "field 'tip': Value error, it is negative" in status.reason
    await fork.cancel()
    assert (await fork.wait()).status == "canceled"


@pytest.mark.parametrize("answer", [{"cents": 5}, Line(cents=5)])
async def test_an_answer_as_json_or_as_a_model(harness, answer):
    strategy, paid = shop(answer=Line, into="line")
    run = await waiting(harness, strategy)
    await run.approve(answer=answer)
    await run.result()
    assert [(order.line.cents, given.cents) for order, given in paid] == [(15, 15)]


class Card(BaseModel):
    cents: Fee
    number: Annotated[str, PlainSerializer(lambda number: "****")]


@pytest.mark.parametrize("message", [{"cents": 5, "number": "42"}, Card(cents=5, number="42")])
async def test_a_message_as_json_or_as_a_model(harness, message):
    strategy, heard = Strategy("shop", Order), []
    hear = strategy.receive(Card, name="hear")(lambda order, card: heard.append(card))
    strategy.chain(START, hear, END)
    run = await waiting(harness, strategy)
    await run.send(message)
    await run.result()
    assert [(card.cents, card.number) for card in heard] == [(15, "42")]


async def test_a_migration_a_map_and_a_subgraph_add_nothing(harness):
    def build(version):
        strategy, item = Strategy("shop", Order, version=version), Strategy("item", Line)
        item.chain(START, item.approval("ok", question="Go on?"), END)
        each = strategy.map(
            "each",
            item,
            over=lambda order: [order.line],
            into=lambda order, lines: setattr(order, "line", lines[0]),
        )
        strategy.chain(START, each, END)
        return strategy

    run = await waiting(harness, build(1), Order(cents=100, line={"cents": 5}))
    assert [(each.verdict, each.reason) for each in (await harness.check(build(2))).runs] == [
        ("migrates", None)
    ]
    harness.deploy(build(2))
    await run.approve()
    order = await run.result()
    assert (order.cents, order.line.cents, (await run.status()).version) == (110, 15, 2)


async def test_a_fact_in_memory(harness):
    strategy, recalled, last = Strategy("shop", Order), [], Concept("last", Card, scope="strategy")

    @strategy.node
    def note(order, ctx):
        ctx.memory.remember(last, Card(cents=5, number="42"))

    @strategy.node
    async def recall(order, ctx):
        recalled.extend(await ctx.memory.recall(last))

    strategy.chain(START, note, recall, END)
    await (await harness.start(strategy, Order(cents=1))).result()
    assert [(card.cents, card.number) for card in recalled] == [(15, "42")]


@pytest.mark.parametrize(("field", "reply"), [("tip", {"tip": 5}), ("line", {"cents": 5})])
async def test_a_models_answer(harness, field, reply):
    harness.model = lambda request: json.dumps(reply)
    strategy = Strategy("shop", Order)
    strategy.chain(START, strategy.llm("ask", model="m", prompt="How much?", output=field), END)
    order = await (await harness.start(strategy, Order(cents=1))).result()
    assert (order.tip or order.line.cents) == 15


@pytest.mark.parametrize("way", ["rollback", "fork"])
async def test_a_forks_refused_values_do_not_get_in_by_its_first_step(harness, way):
    run = await (await waiting(harness, shop()[0])).fork(0, id="copy", set={"tip": -1})
    await run.wait()
    if way == "rollback":
        assert "it is negative" in (await run.rollback(0)).reason
    else:
        run = await run.fork(0, id="second")
    await run.resume()
    status = await run.wait()
    assert (status.status, status.approvals) == ("blocked", [])


async def test_a_worker_checks_an_input_that_an_older_client_validated(harness):
    lax = Strategy("shop", create_model("Order", __base__=Order, cents=(int, ...)))
    lax.chain(START, lax.approval("ok", question="Pay?"), END)
    harness.deploy(shop()[0])
    status = await (await harness.start(lax, {"cents": -1})).wait()
    assert status.status == "failed" and "it is negative" in status.reason


async def test_a_validator_that_rejects_its_own_result_takes_json(harness):
    def bare(id):
        assert id.startswith("ord_")
        return id[4:]

    strategy = Strategy("shop", create_model("Order", id=Annotated[str, AfterValidator(bare)]))
    strategy.chain(START, strategy.node(name="idle")(lambda order: None), END)
    assert (await (await harness.start(strategy, {"id": "ord_1"})).result()).id == "1"


async def test_a_model_in_a_decision_excuses_nothing_beside_it(harness):
    strategy, paid = shop(answer=Line)
    run = await waiting(harness, strategy)
    await run.approve(edit={"tip": 5, "line": Line(cents=5)}, answer=Line(cents=5))
    await run.result()
    assert [(order.tip, order.line.cents, given.cents) for order, given in paid] == [(15, 15, 15)]


class Patch(BaseModel):
    name: str = ""
    email: str | None = None
    token: SecretStr | None = None


@pytest.mark.parametrize("given", [{"name": "Ann"}, {"token": "hunter2"}])
async def test_an_answer_keeps_its_secrets_and_knows_what_was_given(harness, given):
    strategy, paid = shop(answer=Patch)
    run = await waiting(harness, strategy)
    await run.approve(answer=given)
    await run.result()
    [(_, answer)] = paid
    assert (answer, answer.model_fields_set) == (Patch(**given), {*given})
