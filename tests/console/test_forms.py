"""Forms that are drawn from a schema, worked as a person works them, 360 pixels wide."""

# ruff: noqa: F811

import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from playwright.async_api import expect
from pydantic import UUID4, AwareDatetime, BaseModel, Field, NaiveDatetime, ValidationError

from perdure_protocol.records import explain
from tests.console.forms_page import schema_of, stage  # noqa: F401

pytestmark = pytest.mark.browser

LARGE = 2**64 + 1
BLANK = "Fill this in."
COMMA = "A comma is ambiguous. Use a point for decimals, and nothing between thousands."


class Line(BaseModel):
    sku: str = Field(min_length=2)
    price: Decimal = Field(gt=0)


class Card(BaseModel):
    kind: Literal["card"] = "card"
    number: int


class Bank(BaseModel):
    kind: Literal["bank"] = "bank"
    iban: str


class Refund(BaseModel):
    amount_cents: int = Field(gt=0, description="What the customer gets back.")
    reason: str
    note: str | None = None
    tries: int = 3
    lines: list[Line] = []
    pay: Annotated[Card | Bank, Field(discriminator="kind")] | None = None
    either: Card | Bank | None = None
    codes: set[int] = set()
    rates: dict[int, float] = {}
    extra: Any = None


def refund(**fields):
    return json.dumps({"amount_cents": 5, "reason": "late"} | fields)


def limited(annotation, **limits):
    return Annotated[annotation, Field(**limits)]


async def got(stage, method):
    return json.loads(await stage.ask(method))


TYPED = [
    (int, f" +0{LARGE} ", str(LARGE)),
    (int, "1,000", COMMA),
    (int, "1.000", "Enter a whole number, such as 1200."),
    (limited(int, le=LARGE - 1), str(LARGE), f"Must be at most {LARGE - 1}."),
    (limited(int, multiple_of=5), "7", "Must be a multiple of 5."),
    (float, "1.50", "1.5"),
    (float, "1e999", "This is too large for a float."),
    (float, "NaN", "Enter a number, such as 12.50."),
    (Decimal, ".10", '"0.10"'),
    (Decimal, "1,5", COMMA),
    (limited(Decimal, le=1), "1.00000000000000000001", "Must be at most 1."),
    (limited(Decimal, decimal_places=2), "1.005", "Takes at most 2 digits after the point."),
    (limited(str, max_length=1), "😀", '"😀"'),
    (limited(str, max_length=1), "ab", "Takes at most 1 character, and has 2."),
    (limited(str, pattern=r"^\d\-$"), "a-", r"Must match the pattern ^\d\-$"),
    (limited(str, pattern=r"(?i)^a$"), "A", '"A"'),
    (limited(str, pattern=r"^(a+)+$"), "a" * 60 + "!", f'"{"a" * 60}!"'),
    (date, "2030-01-31", '"2030-01-31"'),
    (time, "9:05 utc", '"09:05:00Z"'),
    (time, "24:00", "There is no such time of day."),
    (datetime, "2030-01-31 14:30", '"2030-01-31T14:30:00"'),
    (datetime, "2030-02-30 14:30", "There is no such day."),
    (datetime, "2030-01-31 14:30:00.1234567", "Use at most six digits after the seconds."),
    (NaiveDatetime, "2030-01-31 14:30Z", "Leave out the time zone."),
    (AwareDatetime, "2030-01-31 14:30+0530", '"2030-01-31T14:30:00+05:30"'),
    (AwareDatetime, "2030-01-31 14:30", "Add a time zone: Z for UTC, or an offset such as +02:00."),
    (timedelta, "1.5 days, 90s", '"P1DT12H1M30S"'),
    (timedelta, "1h-30m", "Enter a duration, such as 90s, 1d 2h 30m or PT45M."),
    (limited(timedelta, le=timedelta(days=1)), "25h", "Must be at most 1 day."),
    (UUID4, "1" * 32, "Must be a UUID of version 4."),
]


async def test_typed_text_gives_an_exact_value_or_says_what_is_wrong(stage):
    cases = [(json.dumps(schema_of(annotation)), text) for annotation, text, _ in TYPED]
    assert await stage.call("typed", cases) == [wanted for *_, wanted in TYPED]

    message = json.dumps(schema_of(limited(Decimal, gt=0), plain=True))
    cases = [(message, text) for text in ("1.10", "1,5", "-1")]
    assert await stage.call("typed", cases) == ['"1.10"', COMMA, "Must be more than 0."]

    await stage.draw({}, None)
    await stage.page.evaluate("delete JSON.rawJSON")
    [said] = await stage.call("typed", [('{"type": "integer"}', str(LARGE))])
    assert "cannot keep every digit" in said
    await stage.draw(Refund, refund())
    await stage.press("Edit as JSON")
    await stage.type_json(refund(amount_cents=LARGE))
    assert await stage.ask("read") is None
    assert "cannot keep every digit" in (await stage.errors())["Value as JSON"]


async def test_a_new_value_needs_its_required_fields_and_leaves_defaults_out(stage):
    await stage.draw(Refund)
    assert await stage.ask("read") is None
    assert await stage.errors() == {"amount_cents": BLANK, "reason": BLANK}
    amount = stage.control("amount_cents")
    await expect(amount).to_be_focused()
    await expect(amount).to_have_accessible_description(f"{BLANK} What the customer gets back.")
    await expect(stage.control("tries")).to_have_value("3")

    await stage.page.keyboard.type("7")
    assert await stage.errors() == {"reason": BLANK}
    await stage.press("Use empty text for reason")
    assert await got(stage, "read") == {"amount_cents": 7, "reason": ""}

    await stage.control("note").fill("x")
    await stage.control("note").fill("")
    assert (await got(stage, "read"))["note"] == ""
    await stage.control("note is none").check()
    assert "note" not in await got(stage, "read")
    await stage.control("note is none").uncheck()
    await stage.control("Kind of pay").select_option(label="Bank")
    await stage.control("Kind of either").select_option(label="Card")
    assert await stage.ask("read") is None
    assert await stage.errors() == {"iban": BLANK, "number": BLANK}
    await stage.control("iban").fill("NL1")
    await stage.control("Kind of either").select_option(label="none")
    pay = {"kind": "bank", "iban": "NL1"}
    assert await got(stage, "read") == {"amount_cents": 7, "reason": "", "note": "", "pay": pay}

    await stage.ask("freeze", True)
    assert await stage.page.locator(":is(button, input, select, textarea):enabled").count() == 0
    await stage.ask("freeze", False)
    await expect(amount).to_be_enabled()


async def test_an_edit_touches_and_checks_only_what_changed(stage):
    lines = [{"sku": "A1", "price": "1.10"}, {"sku": "B", "price": "0", "old": LARGE}]
    await stage.draw(Refund, refund(amount_cents=-1, reason="a\r\nb", lines=lines, codes=[1, 2, 2]))
    await stage.press("Remove lines.0")
    await expect(stage.control("sku")).to_be_focused()
    await stage.control("price").fill("2.50")
    await stage.control("reason").fill("a\nb\n\u202ec")
    assert await got(stage, "edits") == {
        "reason": "a\r\nb\r\n\u202ec",
        "lines": [{"sku": "B", "price": "2.50", "old": LARGE}],
    }
    await stage.call("showChanges")
    assert await stage.page.locator(".form-changes :is(dt, span, code)").all_text_contents() == [
        *("reason", "Old", '"a\\r\\n\nb"', "New", '"a\\r\\n\nb\\r\\n\n\\u202ec"'),
        *("lines.0", "Removed", json.dumps(lines[0], indent=2)),
        *("lines.0.price", "Old", '"0"', "New", '"2.50"'),
    ]

    await stage.press("Add an item to codes")
    await stage.page.keyboard.type("1")
    for n in range(2):
        await stage.press("Add a key to rates")
        await stage.page.keyboard.type(f"{'0' * n}7")
        await stage.control("rates.7").last.fill("1")
    await stage.control("amount_cents").fill("")
    assert await stage.ask("edits") is None
    assert await stage.errors() == {
        "amount_cents": BLANK,
        "codes.3": "Item 0 is the same. Each must differ.",
        "key": "This key is there already.",
    }
    await stage.press("Remove codes.3")
    await expect(stage.control("Add an item to codes")).to_be_focused()


async def test_json_is_checked_as_the_form_is_and_switching_loses_nothing(stage):
    await stage.draw(Refund, refund(tries=1))
    await stage.control("amount_cents").fill("1,5")
    await stage.press("Edit as JSON")
    assert await stage.errors() == {"amount_cents": COMMA}
    await stage.control("amount_cents").fill(str(LARGE))
    await stage.press("Edit as JSON")
    assert json.loads(await stage.control("Value as JSON").input_value())["amount_cents"] == LARGE

    misspelt = refund(tries=1, lines=[{"sku": "A1", "price": "1", "prise": 2}])
    for text, said in [
        ("{", "This is not JSON."),
        ('{"tries": 1, "tries": 2}', 'The key "tries" is given twice.'),
        (refund(), "tries: An edit can change this, but cannot remove it."),
        (refund(tries="1"), "tries: Must be a whole number."),
        (refund(tries=1, pay={"iban": "NL1"}), f"pay.kind: {BLANK}"),
        (refund(tries=1, pay={"kind": "card", "iban": "NL1"}), "The keys are kind, number."),
        (misspelt, 'lines.0.prise: There is no key "prise" here. The keys are sku, price.'),
    ]:
        await stage.type_json(text)
        assert await stage.ask("edits") is None
        assert said in (await stage.errors())["Value as JSON"]
    await stage.press("Edit as a form")
    await expect(stage.page.get_by_role("alert")).to_have_text(
        "Correct what is marked, then switch."
    )

    typed = '"lines":[{"sku":"A1","price":0.10000000000000000000100}],"extra":[1.0,2]}'
    await stage.type_json(f"{refund(tries=1)[:-1]},{typed}")
    wanted = '{"lines":[{"sku":"A1","price":"0.10000000000000000000100"}],"extra":[1.0,2]}'
    assert await stage.ask("edits") == wanted
    await stage.press("Edit as a form")
    await stage.control("extra.1").fill("3")
    assert await stage.ask("edits") == wanted.replace("1.0,2", "1.0,3")


async def test_a_refusal_from_the_server_goes_beside_its_fields(stage):
    lines = [{"sku": "A1", "price": "1"}] * 300 + [{"sku": "A1", "price": "-1"}]
    pay, either = {"kind": "bank", "iban": 1}, {"kind": "card", "number": "x"}
    text = refund(lines=lines, pay=pay, either=either, rates={"x": 1})
    with pytest.raises(ValidationError) as refused:
        Refund.model_validate_json(text)
    await stage.draw(Refund, text)
    assert await stage.ask("blame", f"The edit is not valid: {explain(refused.value)}") == "true"
    errors = await stage.errors()
    assert errors.keys() == {"price", "iban", "number", "either"}
    assert errors["price"] == "Input should be greater than 0"
    assert errors["either"].endswith("Bank.iban: Field required")
    price = stage.page.get_by_role("group", name="lines.300").get_by_label("price")
    await expect(price).to_be_focused()

    assert await stage.ask("blame", "field 'rates.x.[key]': No; and 2 more") == "true"
    assert await stage.errors() == {"key": "No"}
    assert await stage.ask("blame", "field 'other': No") == "false"
    assert await stage.ask("blame", "The run has closed.") == "false"

    await stage.draw({"properties": {"address.city": {}}}, '{"address.city": "Ely"}')
    await stage.control("address.city").fill("Rye")
    assert await got(stage, "edits") == {"address.city": "Rye"}
    assert await stage.ask("blame", "field 'order.address.city': Too far") == "true"
    assert await stage.errors() == {"address.city": "Too far"}


async def test_large_deep_and_hostile_values_stay_plain_data_on_a_narrow_page(stage):
    deep = [0]
    for _ in range(150):
        deep = [deep]
    markup = "<img src=x id=marked>" + "w" * 200
    value = {
        "__proto__": {"constructor": 1},
        markup: "\u202e" + markup,
        "many": list(range(5_000)),
        "grid": [[list(range(30))] * 30] * 30,
        "deep": deep,
    }
    await stage.draw(None, json.dumps(value))
    assert await stage.page.locator(".form-field").count() < 300
    assert await stage.ask("edits") == "{}"

    await stage.control("__proto__.constructor").fill("2")
    await stage.control(markup).fill(markup)
    await stage.press("Remove many.0")
    await stage.control("Go to index in many").fill("4000")
    await stage.page.keyboard.press("Enter")
    await expect(stage.control("many.4000")).to_be_focused()
    await stage.control("many.4000").fill("-1")
    assert await got(stage, "changes") == [
        {"path": "__proto__.constructor", "old": 1, "now": 2},
        {"path": markup, "old": "\u202e" + markup, "now": markup},
        {"path": "many.0", "old": 0},
        {"path": "many.4000", "old": 4001, "now": -1},
    ]
    assert (await got(stage, "edits"))["__proto__"] == {"constructor": 2}

    await stage.call("showChanges")
    assert await stage.ask("blame", f"field 'deep{'.0' * 30}': No") == "true"
    assert await stage.page.evaluate("document.activeElement.offsetWidth") > 200
    assert await stage.page.evaluate("document.documentElement.scrollWidth") == 360
    assert await stage.page.locator("#marked").count() == 0
