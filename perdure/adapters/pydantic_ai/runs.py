"""Opens a run of the user's agent, at the place where its last activity left it."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from copy import copy
from dataclasses import dataclass
from types import NoneType
from typing import Any, TypeAlias, cast

from pydantic_ai import Agent, AgentRun, RunContext, exceptions
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, WrapperToolset
from pydantic_ai.usage import RunUsage, UsageLimits

from perdure.adapters.pydantic_ai import stored
from perdure.adapters.pydantic_ai.state import AgentState, Queued
from perdure_protocol.errors import PermanentError
from perdure_protocol.usage import Usage
from perdure_strategies.context import Context

Run: TypeAlias = AgentRun[Any, Any]

_FINAL = (
    exceptions.ToolRetriesExceeded,
    exceptions.OutputRetriesExceeded,
    exceptions.UsageLimitExceeded,
    exceptions.ModelRequestRejectedError,
    exceptions.RunCancelled,
    exceptions.UserError,
)
"""Another attempt would end the same way, or would get round a limit that the user set."""


class Outermost(AbstractCapability[Any]):
    """A capability that is added for one activity, around those of the agent."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])


@dataclass(kw_only=True)
class Runner:
    agent: Agent[Any, Any]
    deps: object
    model: Model | str | None
    model_settings: ModelSettings | None
    usage_limits: UsageLimits | None

    @asynccontextmanager
    async def open(
        self,
        state: AgentState,
        ctx: Context[Any],
        messages: list[ModelMessage],
        capability: Outermost,
    ) -> AsyncIterator[Run]:
        """Runs no node of the framework's graph. What the caller's nodes use is spent in `ctx`."""
        progress = state.progress
        usage = stored.load_usage(progress.usage)
        before = copy(usage)
        try:
            async with self.agent.iter(
                stored.load_prompt(state.prompt),
                message_history=messages,
                deps=self.deps_of(state, ctx),
                model=self.model,
                model_settings=self.model_settings,
                usage_limits=self.usage_limits,
                usage=usage,
                capabilities=[capability],
                infer_name=False,  # It would write the name into the agent.
            ) as run:
                if progress.run_id is not None:
                    run.ctx.state.run_id, run.ctx.state.run_step = progress.run_id, progress.step
                    run.ctx.state.output_retries_used = progress.output_retries
                    run.ctx.deps.new_message_index = progress.first_new_message
                if progress.first_tools is not None:
                    run.ctx.deps.established_tool_names = set(progress.first_tools)
                yield run
        finally:
            ctx.spend(_as_usage(usage - before))

    def deps_of(self, state: AgentState, ctx: Context[Any]) -> object:
        sources = {
            "its input": getattr(state, "deps", None),
            "deps=": self.deps,
            "its lifespan": ctx.deps,
        }
        given = {source: deps for source, deps in sources.items() if deps is not None}
        if len(given) > 1:
            raise PermanentError(f"It has deps from both {' and '.join(given)}. Keep one of them.")
        kind = self.agent.deps_type
        if not given and isinstance(kind, type) and kind not in (object, NoneType):
            raise PermanentError(
                f"Its agent needs deps of type {kind.__name__}. Give them as deps=, from a "
                'lifespan, or as "deps" in the input.'
            )
        return next(iter(given.values()), None)


@dataclass
class WithRetries(WrapperToolset[Any]):
    """Tells a step how often each tool has failed in the activities before it."""

    retries: dict[str, int]

    async def for_run_step(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        ctx.retries.update(self.retries)
        return await super().for_run_step(ctx)


@contextmanager
def final_errors() -> Iterator[None]:
    try:
        yield
    except _FINAL as error:
        raise PermanentError(f"{type(error).__name__}: {error}") from error


def queued_in(run: Run) -> list[Queued]:
    return [
        Queued(
            messages=stored.dump(each.messages), priority=each.priority, placement=each.placement
        )
        for each in run.pending_messages
    ]


def enqueue(run: Run, queued: Sequence[Queued]) -> None:
    for each in queued:
        options = cast(Any, {"priority": each.priority, "placement": each.placement})
        run.enqueue(*stored.load(each.messages), **options)


def _as_usage(used: RunUsage) -> Usage:
    return Usage(
        requests=used.requests,
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cost=float(used.cost or 0),
        cached_tokens=used.cache_read_tokens,
        cache_write_tokens=used.cache_write_tokens,
        reasoning_tokens=used.output_reasoning_tokens,
    )
