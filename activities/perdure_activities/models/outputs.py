"""Decides how to ask a model for a typed answer. The schema is in its instructions in any case."""

from dataclasses import dataclass, replace
from typing import Any

from perdure_activities.models.adapter import Adapter, Completion, Prompt
from perdure_protocol.records import Json
from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.models import Model, ModelRequest, Schema

_ANSWER_TOOL = "final_answer"
_ANSWER_DESCRIPTION = "Gives your final answer, as this call's arguments. Call it alone, and last."
_NOT_IN_STRICT = {"allOf", "not", "patternProperties", "prefixItems", "uniqueItems"}


@dataclass(frozen=True)
class Way:
    """One way to ask. The default leaves it to the instructions."""

    name: str = "prompt"
    schema: Schema | None = None
    strict: bool = False
    tool: Schema | None = None
    must_call: bool = False

    def applied(self, prompt: Prompt) -> Prompt:
        tools = [*prompt.tools, self.tool] if self.tool else prompt.tools
        return replace(
            prompt, tools=tools, must_call=self.must_call, schema=self.schema, strict=self.strict
        )

    def read(self, completion: Completion, reply: Message) -> None:
        """Turns a call of the answer's tool into the text of an ordinary reply."""
        answers = [self.tool is not None and c.name == self.tool.name for c in reply.tool_calls]
        if answers and all(answers):
            reply.content, reply.tool_calls = reply.tool_calls[-1].function.arguments, []
            completion.parts = []
        elif any(answers):
            # An answer that came with other calls was written before their results, so it goes.
            completion.keep_calls(reply, [not is_answer for is_answer in answers])


def ways_to_ask(request: ModelRequest, model: Model, adapter: Adapter) -> list[Way]:
    """The ways to try, best first. The next is for when a server refuses the one before."""
    output = request.output
    if output is None or model.output == "prompt" or output.json.get("type") != "object":
        return [Way()]
    if model.output == "tool":
        name = _ANSWER_TOOL
        while any(tool.name == name for tool in request.tools):
            name += "_"
        tool = Schema(name, output.json, _ANSWER_DESCRIPTION)
        return [Way("forced tool", tool=tool, must_call=True), Way("tool", tool=tool)]
    if model.output is None and request.tools and not adapter.schema_beside_tools:
        return [Way()]
    ways = [Way("schema", output)]
    if strict := _Strict.of(output.json):
        # Strict makes the model write fields that have defaults, so then it comes second.
        way = Way("strict schema", replace(output, json=strict.json), strict=True)
        ways.insert(1 if strict.requires_more else 0, way)
    return [*(way for way in ways if way.strict in adapter.strictness), Way()]


class _Strict:
    """A schema in the subset that strict servers take: closed objects, with all fields required."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.requires_more = False
        self.json: dict[str, Any] = self._closed(schema)

    @classmethod
    def of(cls, schema: dict[str, Any]) -> "_Strict | None":
        """None if the subset cannot say it. A dict, for one, could only ever be empty."""
        try:
            return cls(schema)
        except ValueError:
            return None

    def _closed(self, schema: Json) -> dict[str, Any]:
        if not isinstance(schema, dict) or schema.keys() & _NOT_IN_STRICT:
            raise ValueError
        if "$ref" in schema:
            return {"$ref": schema["$ref"]}  # Nothing may stand beside a reference.
        closed = {k: v for k, v in schema.items() if k not in ("default", "discriminator", "oneOf")}
        if options := schema.get("anyOf") or schema.get("oneOf"):
            closed["anyOf"] = [self._closed(option) for option in options]
        elif "type" not in schema:
            raise ValueError
        for key in schema.keys() & {"properties", "$defs"}:
            closed[key] = {name: self._closed(inner) for name, inner in schema[key].items()}
        if schema.get("type") == "array":
            closed["items"] = self._closed(schema.get("items"))
        if schema.get("type") == "object":
            if "properties" not in schema or schema.get("additionalProperties"):
                raise ValueError
            self.requires_more |= bool(schema["properties"].keys() - schema.get("required", []))
            closed |= {"required": list(schema["properties"]), "additionalProperties": False}
        return closed
