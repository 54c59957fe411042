"""Opens the lifespans that give nodes their dependencies."""

from collections.abc import Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from perdure_protocol.errors import PerdureError
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.program import Program


async def open_lifespans(
    programs: Sequence[Program], deps: dict[Graph[Any, Any], object], stack: AsyncExitStack
) -> None:
    """Adds to `deps` what each lifespan yields, unless it is there already."""
    for graph in (graph for program in programs for graph in program.graphs.values()):
        if graph._lifespan is not None and graph not in deps:
            try:
                deps[graph] = await stack.enter_async_context(
                    asynccontextmanager(graph._lifespan)()
                )
            except Exception as error:
                raise PerdureError(
                    f"The lifespan of '{graph.name}' raised {type(error).__name__}: {error}"
                ) from error
