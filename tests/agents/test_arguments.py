"""A tool runs with the arguments that were shown, which are validated once."""

import itertools
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, create_model

from perdure import END, START, Message, Strategy, tool
from perdure.standin import calls
from tests.runs.test_validated_once import Patch
from tests.strategies.test_validators import Fee, Line


class Chat(BaseModel):
    messages: list[Message] = [Message.user("Go.")]


def desk(harness, one_tool, arguments, version=1):
    """The model is scripted: it makes one call, and then repeats the result."""
    call = calls((one_tool.name, arguments))
    harness.model = lambda request: request.results[-1] if request.results else call
    strategy = Strategy("desk", Chat, version=version)
    strategy.chain(START, strategy.agent("a", model="m", tools=[one_tool]), END)
    return strategy


def buying(**options):
    numbers, bought = itertools.count(1), []

    class Purchase(BaseModel):
        item: str
        cents: Fee
        number: int = Field(default_factory=lambda: next(numbers))

    @tool.effect(**options)
    def buy(purchase: Purchase, json: str = None) -> None:  # noqa: RUF013
        bought.append({"purchase": purchase.model_dump(), "json": json})

    return buy, bought


TEA = {"purchase": {"item": "tea", "cents": "100"}}


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (None, {}),
        ({"purchase.item": "ale"}, {"item": "ale"}),
        ({"purchase.cents": 5}, {"cents": 15}),
    ],
)
async def test_what_was_shown_runs_and_only_an_edit_is_validated(harness, edit, changed):
    buy, bought = buying(approval=True)
    run = await harness.start(desk(harness, buy, TEA), Chat())
    [request] = (await run.wait()).approvals
    assert request.shown == {"purchase": {"item": "tea", "cents": 110, "number": 1}, "json": None}
    assert (await run.approve(edit={"purchase.cents": -1})).outcome == "refused"
    await run.approve(edit=edit)
    await run.result()
    assert bought == [request.shown | {"purchase": request.shown["purchase"] | changed}]


async def test_a_retry_gets_the_same_values(harness):
    buy, bought = buying(idempotent=True)
    harness.crash("a/tools/buy")
    await (await harness.start(desk(harness, buy, TEA), Chat())).result()
    assert [each["purchase"] for each in bought] == [{"item": "tea", "cents": 110, "number": 1}] * 2


def paying(kind, paid):
    @tool.effect(approval=True)
    def pay(cents: kind) -> None:
        paid.append(cents)

    return pay


async def test_a_validator_deployed_during_the_wait_has_the_approver_asked_again(harness):
    paid = []
    run = await harness.start(desk(harness, paying(int, paid), {"cents": 100}), Chat())
    await run.wait()
    harness.deploy(desk(harness, paying(Fee, paid), {}))
    await run.approve()
    [again] = (await run.wait()).approvals
    assert (again.shown, paid) == ({"cents": 110}, [])
    await run.approve(again.id)
    assert (await run.result()).messages[-1].text == "Done."
    assert paid == [110]


async def test_a_validator_may_make_a_live_object(harness):
    class Account:
        def __init__(self, name):
            self.name = name

    paid = []
    kind = Annotated[str, AfterValidator(lambda name: Account(name))]
    run = await harness.start(desk(harness, paying(kind, paid), {"cents": "ada"}), Chat())
    assert (await run.wait()).approvals[0].shown == {"cents": "ada"}
    await run.approve()
    await run.result()
    assert [account.name for account in paid] == ["ada"]


async def test_an_undo_gets_the_arguments_and_the_result_of_its_call(harness):
    undone = []

    def refund(cents: int, result: Line) -> None:
        undone.append((cents, result.cents))

    @tool.effect(undo=refund)
    def pay(cents: Fee) -> Line:
        return Line(cents=cents)

    run = await harness.start(desk(harness, pay, {"cents": 100}), Chat())
    await run.result()
    harness.model = lambda request: "Nothing to do."
    await run.rollback(0)
    await run.result()
    assert undone == [(110, 120)]


@pytest.mark.parametrize(
    ("given", "edit"),
    [({"name": "Ann"}, {}), ({"name": "Ann"}, {"email": "a@example.com"}), ({"token": "x"}, {})],
)
async def test_a_model_keeps_its_secrets_and_knows_what_was_given(harness, given, edit):
    paid = []
    run = await harness.start(desk(harness, paying(Patch, paid), {"cents": given}), Chat())
    await run.wait()
    await run.approve(edit={f"cents.{name}": value for name, value in edit.items()})
    await run.result()
    [patch] = paid
    assert (patch, patch.model_fields_set) == (Patch(**given, **edit), {*given, *edit})


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"a": int}, {"a": 1}),
        ({"a": int, "dry": bool, "fee": (int, 9)}, {"a": 1, "dry": True, "fee": 9}),
    ],
)
async def test_a_deploy_that_changes_what_the_tool_gets_asks_again(harness, fields, shown):
    paid, old = [], create_model("Order", a=int, dry=bool)
    given = {"cents": {"a": 1, "dry": True}}
    run = await harness.start(desk(harness, paying(old, paid), given), Chat())
    await run.wait()
    harness.deploy(desk(harness, paying(create_model("Order", **fields), paid), {}))
    await run.approve()
    assert ((await run.wait()).approvals[0].shown, paid) == ({"cents": shown}, [])
