"""A blank page that has the console's forms, under the console's own policy."""

import json

import pytest
from pydantic import TypeAdapter

from perdure_protocol.state_schema import StateSchema
from tests.console.blank_page import blank_page

PAGE = """
<link rel="stylesheet" href="form.css">
<script type="module" src="forms_driver.js"></script>
<main><div class="panel narrow stack" id="stage"></div></main>
"""


def schema_of(annotation, *, plain=False):
    """The schema as Perdure writes it for a state or, with `plain`, for a message."""
    options = {} if plain else {"by_alias": False, "schema_generator": StateSchema}
    return TypeAdapter(annotation).json_schema(**options)


class Stage:
    """The one form on the page. Values cross as JSON text, so that no digit is lost on the way."""

    def __init__(self, page):
        self.page = page

    async def call(self, name, *arguments):
        return await self.page.evaluate("([f, given]) => driver[f](...given)", [name, arguments])

    async def draw(self, schema, text=None):
        schema = schema if isinstance(schema, dict | None) else schema_of(schema)
        await self.call("draw", json.dumps(schema), text)

    async def ask(self, method, *arguments):
        """What a method of the form gives, as JSON text, or None if it throws Invalid."""
        return await self.call("ask", method, *arguments)

    async def errors(self):
        """By the name of each control that is marked, the error that describes it."""
        return await self.call("errors")

    def control(self, name):
        return self.page.get_by_label(name, exact=True)

    async def press(self, name):
        await self.page.get_by_role("button", name=name, exact=True).click()

    async def type_json(self, text):
        await self.control("Value as JSON").fill(text)


@pytest.fixture
async def stage(tab):
    with blank_page(PAGE) as url:
        yield Stage(await tab(url, width=360))
