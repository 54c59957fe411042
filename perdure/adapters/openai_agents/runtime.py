"""Holds what every node of one strategy needs."""

import inspect
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from agents import Agent, RunConfig, RunHooks

from perdure.adapters.openai_agents.context import Contexts
from perdure.adapters.openai_agents.parameters import Parameters
from perdure.adapters.openai_agents.roster import Roster
from perdure_strategies.context import Context
from perdure_strategies.state.model import StateModel

T = TypeVar("T")

_ON_AN_AGENT = {"on_agent_start": "on_start", "on_agent_end": "on_end"}


@dataclass
class Runtime:
    roster: Roster
    contexts: Contexts
    run_config: RunConfig | None
    hooks: RunHooks[Any]
    max_turns: int | None
    stream: bool

    @cached_property
    def arguments(self) -> dict[str, StateModel[Any]]:
        """The types of each tool's arguments, by node, if it has any."""
        models = {node: Parameters(tool).model for node, tool in self.roster.tools.items()}
        return {node: StateModel(model) for node, model in models.items() if model}

    def config(self, ctx: Context[Any]) -> RunConfig:
        """The group joins the traces of a run's requests, and gives them one prompt cache key."""
        config = self.run_config or RunConfig()
        return replace(config, group_id=config.group_id or ctx.run_id)

    async def fire(self, event: str, context: object, agent: Agent[Any], *more: object) -> None:
        """Calls the run's hook of that name, and then the agent's own."""
        await getattr(self.hooks, event)(context, agent, *more)
        if agent.hooks is not None:
            await getattr(agent.hooks, _ON_AN_AGENT.get(event, event))(context, agent, *more)


async def resolved(value: T | Awaitable[T]) -> T:
    """The SDK lets most callbacks be sync or async."""
    return await value if inspect.isawaitable(value) else value


async def holds(setting: Any, *arguments: object) -> bool:
    """Reads an option that is a bool, or a function that gives one."""
    return bool(await resolved(setting(*arguments)) if callable(setting) else setting)
