"""Reads the types of a tool's arguments and of its result from its function."""

import inspect
import json
from contextlib import suppress
from typing import Any

from agents import FunctionTool, UserError
from agents.function_schema import function_schema
from pydantic import BaseModel

from perdure_protocol.records import Json
from perdure_strategies.agents.signature import loaded_as


class Parameters:
    """A tool that `function_tool` did not build has no types, and checks its own arguments."""

    def __init__(self, tool: FunctionTool) -> None:
        self.names = list(tool.params_json_schema.get("properties", ()))
        self.model: type[BaseModel] | None = None
        self.returns: Any = Any
        with suppress(AttributeError, NameError, UserError):
            function: Any = tool.__wrapped__
            schema = function_schema(
                function if inspect.isroutine(function) else function.__call__,
                name_override=tool.name,
                use_docstring_info=False,
                strict_json_schema=False,
            )
            self.model, self.returns = schema.params_pydantic_model, schema.return_annotation

    def read(self, arguments: dict[str, Any]) -> Json:
        """The arguments as the function will get them, as JSON. Raises if they are invalid."""
        if self.model is None:
            return arguments
        text = json.dumps(arguments)
        try:
            parsed = self.model(**json.loads(text))
        except ValueError:  # A strict field, such as a date, takes text only from JSON.
            parsed = self.model.model_validate_json(text)
        return parsed.model_dump(mode="json", by_alias=True)

    def restored(self, result: Json) -> object:
        """A stored result as the type that the function returns, if it has one and that fits."""
        with suppress(Exception):
            return loaded_as(self.returns, result)
        return result
