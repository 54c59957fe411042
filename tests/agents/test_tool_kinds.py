"""What may be a tool, and what a tool may return. The model is scripted."""

import base64
from decimal import Decimal
from functools import partial, update_wrapper

import pytest

from perdure import Context, DefinitionError, Image, InvalidValue, Message, Window, tool
from perdure.standin import calls
from perdure_protocol import limits
from perdure_strategies.agents.local_tools import LocalTool
from perdure_strategies.agents.results import Result
from perdure_strategies.agents.shortening import windowed
from tests.agents.scripts import HELP, Chat, agent, turns


async def results(harness, tools, *wanted):
    harness.model = turns(calls(*wanted), "Done.")
    final = await (await harness.start(agent("a", *tools), HELP)).result()
    return [message.content for message in final.messages[2:-1]]


class Till:
    def __init__(self):
        self.paid = []

    def take_back(self, cents: int) -> None:
        self.paid.remove(cents)

    @tool.effect(undo=take_back, approval=lambda cents: cents > 100)
    async def pay(self, cents: int) -> int:
        """Pays."""
        self.paid.append(cents)
        return len(self.paid)

    def count(self) -> int:
        return len(self.paid)

    def __call__(self, factor: int) -> int:
        return factor * 2


async def test_a_method_and_its_undo_belong_to_their_instance(harness):
    till, other = Till(), Till()
    harness.model = turns(calls(("pay", {"cents": 5})), "Done.")
    run = await harness.start(agent("a", till.pay), HELP)
    await run.result()
    assert (await other.pay(7), till.paid) == (1, [5])
    harness.model = turns("Nothing to do.")
    await run.rollback("support")
    await run.result()
    assert (till.paid, other.paid) == ([], [7])


async def test_a_bound_method_and_a_callable_object_can_be_made_tools(harness):
    tools = [tool(Till().count), tool(Till(), name="twice")]
    assert await results(harness, tools, ("count", {}), ("twice", {"factor": 4})) == ["0", "8"]


async def look_up(table: "Table", order: "int", tenant: "Tenant", ctx: "Context") -> str:  # noqa: F821
    """Looks up an order."""
    return f"{table} {order} {tenant} {ctx.attempt}"


@pytest.mark.parametrize("dress", [lambda made: made, lambda made: update_wrapper(made, look_up)])
async def test_a_model_can_neither_see_nor_override_what_a_partial_has_fixed(harness, dress):
    made = tool(dress(partial(look_up, "orders", tenant="acme")))
    schema = LocalTool(made, Chat, None).schema
    assert (schema.description, [*schema.json["properties"]]) == ("Looks up an order.", ["order"])
    wanted = ("look_up", {"order": 7}), ("look_up", {"order": 7, "tenant": "rival"})
    found, refused = await results(harness, [made], *wanted)
    assert (found, "field 'tenant'" in refused) == ("orders 7 acme 1", True)


def test_a_partial_cannot_shed_a_tools_approval():
    with pytest.raises(InvalidValue, match="would lose its options"):
        tool(partial(Till().pay, 5))


async def test_a_decimal_argument_keeps_every_digit(harness):
    @tool
    def pay(amount: Decimal, rate: float) -> str:
        return f"{amount} {rate}"

    reply = calls(("pay", {}))
    reply["tool_calls"][0]["function"]["arguments"] = (
        '{"amount": 12345678901234567.80, "rate": 0.5}'
    )
    harness.model = turns(reply, "Done.")
    final = await (await harness.start(agent("a", pay), HELP)).result()
    assert final.messages[2].text == "12345678901234567.80 0.5"


PARAMETERS = {"properties": {"order-id": {"type": "string"}, "cents": {"maximum": 100}}}


async def test_a_json_schema_decides_what_reaches_the_function(harness):
    def forward(route, cents, state: Chat, **arguments):
        return [route, cents, len(state.messages), arguments]

    made = tool(partial(forward, "/pay"), name="pay", parameters=PARAMETERS)
    given = [{"order-id": "A1", "cents": 5}, {"cents": 101}, {}]
    given += [{"cents": 5, name: "mine"} for name in ("route", "state")]
    told = await results(harness, [made], *(("pay", each) for each in given))
    assert told[0] == '["/pay", 5, 2, {"order-id": "A1"}]'
    assert [each.removeprefix("Error: The arguments are not valid: ") for each in told[1:]] == [
        "field 'cents': 101 is greater than the maximum of 100.",
        "field 'cents' is missing.",
        "there is no field 'route'.",
        "there is no field 'state'.",
    ]


async def test_an_edit_is_checked_against_the_json_schema(harness):
    paid = []
    options = {"name": "pay", "parameters": PARAMETERS, "approval": True}
    harness.model = turns(calls(("pay", {"cents": 90})), "Done.")
    run = await harness.start(agent("a", tool.effect(lambda **a: paid.append(a), **options)), HELP)
    assert (await run.wait()).approvals[0].shown == {"cents": 90}
    assert "maximum of 100" in (await run.approve(edit={"cents": 500})).reason
    assert (await run.approve(edit={"cents": 50})).accepted
    await run.result()
    assert paid == [{"cents": 50}]


@pytest.mark.parametrize(
    ("made", "problem"),
    [
        (Till.pay, "a method with no instance"),
        (tool(Till().count, parameters=PARAMETERS), "has order-id, cents, which its function"),
        (
            tool.effect(lambda **given: 0, name="pay", parameters=PARAMETERS, undo=lambda cents: 0),
            "in its undo, 'cents' is not one of the tool's arguments, or may be left out",
        ),
        (tool(Till().count, parameters={"required": 3}), "is not a JSON Schema"),
        (tool(Till().count, parameters={"type": "array"}), 'with "type": "object"'),
    ],
)
async def test_a_tool_that_no_call_could_fit_is_refused(harness, made, problem):
    with pytest.raises(DefinitionError, match=problem):
        harness.deploy(agent("a", made))


async def test_pictures_anywhere_in_a_result_go_into_its_message(harness):
    @tool
    def look() -> dict:
        return {"front": Image(b"\x89PNG", "image/png"), "size": 3}

    url = f"data:image/png;base64,{base64.b64encode(b'%cPNG' % 0x89).decode()}"
    assert await results(harness, [look], ("look", {})) == [
        [
            {"type": "text", "text": '{"front": "[Image 1]", "size": 3}'},
            {"type": "image_url", "image_url": {"url": url}},
        ]
    ]


def test_pictures_count_towards_a_windows_tokens():
    picture = Message(role="user", content=[Image(b"x", "image/png")._as_part()])
    assert len(windowed(Window(tokens=2_500), [picture] * 5)) == 2


class Row:
    def __repr__(self):
        return f"Row({object()!r})"


@pytest.mark.parametrize(
    "returned",
    [
        object(),
        {"rows": [Row()]},
        print.__call__,
        lambda: None,
        b"\xff",
        Image(b"<svg/>", "image/svg+xml"),
        Image(b"x" * (limits.IMAGE_BYTES + 1), "image/png"),
    ],
    ids=lambda returned: type(returned).__name__,
)
def test_what_a_model_cannot_read_is_left_out_with_a_warning(caplog, returned):
    result = Result.of("find", returned)
    assert "[Left out: a" in str(result.value) and "0x" not in str(result.value)
    assert not result.images and "The result of tool 'find' holds" in caplog.text
