"""Builds an MCP server's nodes. The graph is built before its tools are listed, so they share:

    NAME -> [NAME.approval ->] NAME.effect

NAME looks the tool up. It runs a read-only call itself, and passes any other on.
"""

import asyncio
import re
from typing import Any

from perdure_protocol.errors import NotDone, PermanentError
from perdure_protocol.manifest import END
from perdure_protocol.records import digest, seconds
from perdure_strategies.agents.calls import DECLINED, Call, WayIn, question
from perdure_strategies.agents.models import Schema
from perdure_strategies.agents.remote_schemas import for_models
from perdure_strategies.agents.tools import NAME_CHARS, MCPTools, RemoteTool, ToolError
from perdure_strategies.context import Context, world_of
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.nodes import DEFAULT_RETRIES, DEFAULT_TIMEOUT

FAILED = "Error: "
"""Begins the result of a call that the server reported as failed."""
MAY_HAVE_RUN = (
    "This call may have taken effect, in whole or in part. Unless the error rules that out, "
    "find out what it did before you call it again."
)


def call_seconds(server: MCPTools) -> float:
    return seconds(server.timeout or DEFAULT_TIMEOUT)


class RemoteTools:
    def __init__(self, server: MCPTools) -> None:
        self.server, self.name = server, server.name

    async def schemas(self, ctx: Context[Any]) -> list[Schema]:
        return [
            Schema(
                f"{self.name}__{alias}", for_models(tool.parameters), tool.description, remote=True
            )
            for alias, tool in (await self._offered(ctx)).items()
        ]

    def add_to(self, graph: Graph[Call, Any]) -> list[WayIn]:
        """Adds the server's nodes. Returns its entry node, with its condition."""
        options: dict[str, Any] = {"timeout": self.server.timeout} if self.server.timeout else {}
        options["queue"] = self.server.queue
        effect = f"{self.name}.effect"
        graph.node(name=self.name, **options)(self._sort)
        graph.effect(name=effect, **options)(self._act)
        graph.edge(self.name, END, when=lambda call: call.is_over)
        graph.chain(self.name, effect, END)
        if self.server.approval:
            gate = graph.approval(f"{self.name}.approval", question=question, subject="arguments")
            graph.edge(self.name, gate, when=lambda call: call.needs_approval)
            graph.edge(gate, effect)
            graph.edge(gate, DECLINED, on="rejected")
        return [(self.name, lambda call: True)]

    async def _sort(self, call: Call, ctx: Context[Any]) -> None:
        # A read stops just short of the node's timeout, which would leave no word for the model.
        limit = call_seconds(self.server)
        deadline = asyncio.get_running_loop().time() + limit - min(1.0, limit / 10)
        with call.keeping_errors():
            tool = (await self._offered(ctx)).get(_without_server(call.tool))
            if tool is None:
                raise ToolError(f"There is no tool named '{call.tool}'.")
            _check(call.arguments, tool)
            read_only = tool.marked_read_only or tool.name in self.server.read_only
            gated = self.server.approval
            call.tool = f"{self.name}__{tool.name}"
            if isinstance(gated, bool):
                call.needs_approval = gated and not read_only
            else:
                call.needs_approval = tool.name in gated
            if read_only and not call.needs_approval:
                result = await self._read(tool, call, ctx, deadline)
                call.finish(result, failed=_says_failed(result))
            elif not read_only and ctx.last_error and ctx.last_error.type == "ConnectionError":
                # It was lost as a read, and the server has withdrawn its mark since.
                raise ToolError(f"The call's reply was lost.\n{MAY_HAVE_RUN}")

    async def _read(
        self, tool: RemoteTool, call: Call, ctx: Context[Any], deadline: float
    ) -> object:
        """Makes a read-only call. Once no retry is left, its failure goes to the model."""
        try:
            try:
                async with asyncio.timeout_at(deadline):
                    return await world_of(ctx).call_tool(self.server, tool.name, call.arguments)
            except TimeoutError:
                raise ConnectionError(
                    f"MCP server '{self.name}' did not answer a call of '{tool.name}' within its "
                    f"`timeout` of {call_seconds(self.server):g} s."
                ) from None
        except (ConnectionError, NotDone) as error:
            if ctx.attempt > DEFAULT_RETRIES or isinstance(error, PermanentError):
                raise ToolError(str(error)) from error
            raise

    async def _act(self, call: Call, ctx: Context[Any]) -> None:
        with call.keeping_errors(effect=True):
            name = _without_server(call.tool)
            if self.server.only is not None and name not in self.server.only:
                raise ToolError(f"'{call.tool}' is no longer offered. The call did not run.")
            result = await world_of(ctx).call_tool(self.server, name, call.arguments)
            # A model that reads only "Error" calls again, though the effect may have happened.
            if failed := _says_failed(result):
                result = (
                    [*result, MAY_HAVE_RUN]
                    if isinstance(result, list)
                    else f"{result}\n{MAY_HAVE_RUN}"
                )
            call.finish(result, failed=failed)

    async def _offered(self, ctx: Context[Any]) -> dict[str, RemoteTool]:
        server = self.server
        tools = {tool.name: tool for tool in await world_of(ctx).list_tools(server)}
        gated = () if isinstance(server.approval, bool) else server.approval
        if missing := sorted({*gated, *(server.only or ())} - tools.keys()):
            # A misspelt or renamed tool must not slip past its approval.
            raise PermanentError(
                f"MCP server '{self.name}' has no tool {', '.join(missing)}. Correct `only` or "
                f"`approval`. Its tools are: {', '.join(tools)}."
            )
        names = tools if server.only is None else server.only
        return {self._alias(name): tools[name] for name in sorted(names)}

    def _alias(self, name: str) -> str:
        """A tool name that models accept. MCP also allows longer names, and dots."""
        room = NAME_CHARS - len(self.name) - 2
        safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
        if safe == name and len(name) <= room:
            return name
        return f"{safe[: room - 7]}_{digest(name)[:6]}"


def _says_failed(result: object) -> bool:
    first = result[0] if isinstance(result, list) and result else result
    return isinstance(first, str) and first.startswith(FAILED)


def _without_server(name: str) -> str:
    return name.partition("__")[2]


def _check(arguments: dict[str, Any], tool: RemoteTool) -> None:
    """Rejects bad arguments before they reach an approver or count as an effect."""
    import jsonschema  # It is slow to import, and only MCP needs it here.
    from referencing import Registry

    try:
        # With an empty registry, a server's schema cannot make the worker fetch a URL.
        jsonschema.validate(arguments, tool.parameters, registry=Registry())
    except jsonschema.ValidationError as error:
        raise ToolError(f"The arguments are not valid: {error.message[:400]}.") from None
    except Exception:
        return  # The schema is broken, so leave it to the server to validate the arguments.
