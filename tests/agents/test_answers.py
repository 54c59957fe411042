"""What counts as the answer in a reply's text."""

from decimal import Decimal

import pytest
from pydantic import BaseModel, model_validator

from perdure import Message
from perdure_strategies.agents.models import ModelReply
from perdure_strategies.agents.replies import BadAnswer, Form


class Check(BaseModel):
    fraud: bool = False
    type: str = ""


class Case(BaseModel):
    checks: list[Check]


def read(kind, text, **more):
    return Form("answer", kind).read(ModelReply(Message.assistant(text), **more))


ANSWER = '{"fraud": true, "type": "</think>```"}'
DRAFT = 'Maybe ```json\n{"fraud": true}\n``` but no.'


@pytest.mark.parametrize(
    "text",
    [
        f"<think>Is it {{}}?</think>\n```json\n{ANSWER}\n```",
        f"Is it ```{{}}```?</think>{ANSWER}",
        f"<thinking>{{}}</thinking> {ANSWER}",
        f"Here:\n```\n{ANSWER}\n```\nThat is all.",
        ANSWER,
    ],
)
def test_thinking_is_no_part_of_a_typed_answer(text):
    assert read(Check, text) == Check(fraud=True, type="</think>```")


@pytest.mark.parametrize(
    "text",
    [f"{DRAFT}</think>No fraud.", f"{DRAFT}</think>", f"{DRAFT}[/THINK]", f"<thinking>{DRAFT}"],
)
def test_a_draft_is_no_answer(text):
    with pytest.raises(BadAnswer):
        read(Check, text)


def test_a_typed_answer_that_was_cut_off_is_no_answer_but_plain_text_is():
    with pytest.raises(BadAnswer, match="cut off"):
        read(Check, DRAFT, cut_off=True)
    assert read(str, DRAFT, cut_off=True) == DRAFT


@pytest.mark.parametrize("kind", [str, Check])
@pytest.mark.parametrize("text", ["", " \n", "<think>4</think>\n", "<think>{}", "Hm.</think>"])
def test_nothing_is_no_answer(kind, text):
    with pytest.raises(BadAnswer, match="it is empty"):
        read(kind, text)


def test_plain_text_loses_its_thinking_and_keeps_a_mention_of_the_tag():
    assert read(str, 'It is "Paris"</think>\n\nParis') == "Paris"
    for text in (ANSWER, "Close it with `</think>`.", "Write <think> and then </think>."):
        assert read(str, text) == text


def test_many_fences_are_read_at_once():
    with pytest.raises(BadAnswer):  # A pattern that backtracked would take days.
        read(Check, "```\n" * 100_000 + "}")


@pytest.mark.parametrize(
    ("kind", "text", "key"),
    [
        (Check, '{"out": {"fraud": true}}', "out"),
        (Check, '{"is_fraud": true}', "is_fraud"),
        (Check, '{"type": "object", "properties": {"fraud": {"type": "boolean"}}}', "properties"),
        (Case, '{"checks": [{"check": {"fraud": true}}]}', "check"),
    ],
)
def test_a_wrapped_answer_does_not_become_the_defaults(kind, text, key):
    with pytest.raises(BadAnswer, match=f"no field '{key}'"):
        read(kind, text)


def test_an_unknown_key_that_hides_no_field_is_harmless():
    class Renaming(Check):
        @model_validator(mode="before")
        @classmethod
        def rename(cls, given):
            return {"fraud": given["is_fraud"]}

    assert read(Check, '{"fraud": true, "why": {"a": 1}}').fraud
    assert read(Renaming, '{"is_fraud": true}').fraud
    assert read(Check, "{}") == Check()


class Invoice(BaseModel):
    total: Decimal | None = None
    taxes: dict[str, tuple[float, Decimal]] = {}
    parts: list["Invoice"] = []
    either: Decimal | str = ""


@pytest.mark.parametrize("number", ["12345678901234567.89", "19.90"])
def test_a_decimal_keeps_its_digits(number):
    text = '{"parts": [{"total": N}], "taxes": {"vat": [0.5, N]}, "either": 1.5}'
    invoice = read(Invoice, text.replace("N", number))
    [(rate, tax)] = invoice.taxes.values()
    assert (str(invoice.parts[0].total), str(tax), rate) == (number, number, 0.5)
    assert invoice.either == Decimal("1.5")
    assert str(read(Decimal, f'{{"answer": {number}}}')) == number
