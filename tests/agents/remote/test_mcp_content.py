"""What a model is shown of a tool's schema, and of its result."""

import base64
import json

import pytest
from jsonschema import Draft202012Validator

from perdure_activities.mcp.content import for_model
from perdure_strategies.agents.remote_schemas import for_models
from tests.agents.remote.conftest import both_eras
from tests.agents.remote.raw_server import PAY, events, page, says

PNG = b"\x89PNG\r\n\x1a\n picture"
TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def encoded(data):
    return base64.b64encode(data).decode()


def texts(*texts, **more):
    return {"content": [{"type": "text", "text": text} for text in texts], **more}


def holding(*blocks):
    return {"content": list(blocks)}


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (texts("Found 1.", structuredContent={"id": "é"}), 'Found 1.\n{"id": "é"}'),
        (texts('{"b":2,"a":1}', structuredContent={"a": 1, "b": 2}), '{"b":2,"a":1}'),
        (texts("Hi", '{"a":1}', structuredContent={"a": 1}), 'Hi\n{"a":1}'),
        (texts("7", structuredContent={"result": "7"}), "7"),
        (texts("7", structuredContent={"result": 7}), "7"),
        (texts("1", "2", structuredContent={"result": [1, 2]}), "1\n2"),
        (texts("Hi", structuredContent={"result": "Hi", "n": 1}), 'Hi\n{"result": "Hi", "n": 1}'),
        (texts(structuredContent={"result": []}), '{"result": []}'),
        ({"structuredContent": 0}, "0"),
        (texts("No.", isError=True, structuredContent=[1]), "Error: No.\n[1]"),
        (texts(), "[The tool returned nothing.]"),
        ({"isError": True}, "Error: [The tool returned nothing.]"),
        (texts("Cut \ud83d"), "Cut ?"),
        ({"content": "Plain"}, "Plain"),
        (holding({"type": "resource_link", "name": "a", "uri": "x:a"}), "[a](x:a)"),
        (holding({"type": "resource", "resource": {"text": "Inside"}}), "Inside"),
        (holding({"resource": {"blob": encoded(b"a,b"), "mimeType": "text/csv"}}), "a,b"),
    ],
)
def test_a_result_is_shown_whole_and_once(result, shown):
    assert for_model(result) == shown


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (holding({"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}), "3 bytes of type"),
        (holding({"type": "image", "data": "?", "mimeType": "image/png"}), "not base64"),
        (holding({"type": "video", "id": "v7"}), "v7"),
        (holding({"type": "text", "text": {"id": "t7"}}), "t7"),
        ({"toolResult": "r7"}, "r7"),
        (["l7"], "l7"),
    ],
)
def test_what_cannot_be_shown_is_named(result, shown):
    assert shown in for_model(result)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "data": encoded(PNG), "mimeType": "image/png"},
        {"type": "image", "data": encoded(PNG).rstrip("="), "mimeType": "image/jpeg"},
        {"type": "image", "data": f"data:image/png;base64,{encoded(PNG)}"},
        {"type": "resource", "resource": {"blob": encoded(PNG), "mimeType": "image/png"}},
    ],
)
def test_an_image_is_kept_as_what_it_is(block):
    caption, image = for_model(holding({"type": "text", "text": "Look."}, block))
    assert (caption, image.data, image.media_type) == ("Look.", PNG, "image/png")


@both_eras("raw")
async def test_a_result_that_the_client_would_reject_is_returned(gateway, raw):
    schema = {"type": "object", "required": ["id"]}
    raw.on["tools/list"] = page(PAY | {"outputSchema": schema})
    large = "x" * 1_100_000
    for reply, shown in [
        ({"result": texts("Paid.", structuredContent={"n": 1})}, 'Paid.\n{"n": 1}'),
        (events({"result": holding({"type": "video", "id": "v7"})}), "v7"),
        ({"result": "r7"}, "r7"),
        (says("Cut \ud83d"), "Cut ?"),
        (events(says(large)), large),
    ]:
        raw.on["tools/call"] = reply
        assert shown in await gateway.call_tool(raw.tools, "pay", {})


def having(**properties):
    return {"type": "object", "properties": properties}


def requiring(*required, **properties):
    return having(**properties) | {"required": list(required)}


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({}, having()),
        ({"type": "object"}, having()),
        ({"type": "object", "properties": [], "required": None, "$schema": "x"}, having()),
        (having(a={"type": "array"}), having(a={"type": "array", "items": {}})),
        (
            having(a={"anyOf": [{"type": ["array", "null"], "items": True}]}),
            having(a={"anyOf": [{"type": ["array", "null"], "items": {}}]}),
        ),
        (
            having(a={"type": "array", "items": [TEXT, NUMBER]}),
            having(a={"type": "array", "items": {"anyOf": [TEXT, NUMBER]}}),
        ),
        (
            having(a=TEXT | {"required": True, "pattern": r"\p{L}"}, b={"type": "any"}, c=True),
            having(a=TEXT, b={}, c={}),
        ),
        (having(a={"$ref": "#/$defs/gone"}, b={"$ref": "other.json"}), having(a={}, b={})),
        (having(a=TEXT) | {"anyOf": [{"required": ["a"]}, {}], "not": {}}, having(a=TEXT)),
        (
            {"oneOf": [requiring("a", "b", a=TEXT, b=TEXT), requiring("a", a=NUMBER)]},
            requiring("a", a={"anyOf": [TEXT, NUMBER]}, b=TEXT),
        ),
        ({"allOf": [requiring("a", a=TEXT), having(b=TEXT)]}, requiring("a", a=TEXT, b=TEXT)),
        (
            {"$ref": "#/$defs/A", "$defs": {"A": having(a={"$ref": "#/$defs/A"})}},
            having(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": having(a={"$ref": "#/$defs/A"})}},
        ),
        ({"$ref": "#"}, having()),
    ],
)
def test_a_schema_that_providers_refuse_is_mended(given, shown):
    assert for_models(given) == shown
    Draft202012Validator.check_schema(shown)


def test_a_sound_schema_is_left_alone():
    odd_names = {"items": TEXT, "$ref": TEXT, "type": {"default": {"type": "array"}}}
    schema = requiring("type", **odd_names) | {"additionalProperties": False, "title": "Pay"}
    assert json.dumps(for_models(schema)) == json.dumps(schema)
