"""A blank page that has the console's forms, under the console's own policy."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from pydantic import TypeAdapter

import perdure.api
from perdure.api.middleware import _POLICY
from perdure_protocol.state_schema import StateSchema

CONSOLE = Path(perdure.api.__file__).parent / "console"
PAGE = b"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Forms</title>
<link rel="stylesheet" href="base.css">
<link rel="stylesheet" href="controls.css">
<link rel="stylesheet" href="form.css">
<script type="module" src="forms_driver.js"></script>
<main><div class="panel narrow stack" id="stage"></div></main>
"""
TYPES = {".js": "text/javascript", ".css": "text/css"}


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        name = Path(self.path).name
        file = (Path(__file__).parent if name == "forms_driver.js" else CONSOLE) / name
        self.send_response(200)
        self.send_header("Content-Type", TYPES.get(file.suffix, "text/html"))
        self.send_header("Content-Security-Policy", _POLICY)
        self.end_headers()
        self.wfile.write(file.read_bytes() if file.is_file() else PAGE)

    def log_message(self, *_):
        pass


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
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield Stage(await tab(f"http://127.0.0.1:{server.server_port}/", width=360))
        finally:
            server.shutdown()
