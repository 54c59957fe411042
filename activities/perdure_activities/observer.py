"""Defines the hooks for telemetry. Nothing here records anything or imports OpenTelemetry."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from perdure_protocol.jobs import Job
from perdure_protocol.results import Report
from perdure_protocol.usage import Usage
from perdure_strategies.agents.models import Api, Model, ModelReply, ModelRequest


@dataclass
class Try:
    """One job while this process works on it."""

    strategy: str
    run_id: str
    execution: str
    job: Job
    path: str | None
    """The path of the running node. It changes as a local batch advances."""
    report: Report | None = None


@dataclass
class ModelCall:
    """One request to one model. The gateway fills in what it learns, however the request ends."""

    request: ModelRequest
    model: Model
    api: Api
    url: str
    stream: bool
    usage: Usage | None = None
    response_id: str | None = None
    response_model: str | None = None
    finish_reason: str | None = None
    """In the provider's own word."""
    reply: ModelReply | None = None


@dataclass
class RemoteCall:
    tool: str
    arguments: dict[str, Any]
    result: object = None


current_try: ContextVar[Try | None] = ContextVar("perdure_try", default=None)

_UNSEEN = nullcontext()


class Observer:
    """Hooks that record nothing. A worker that has telemetry uses a subclass."""

    @contextmanager
    def job(self, current: Try) -> Iterator[None]:
        token = current_try.set(current)
        try:
            yield
        finally:
            current_try.reset(token)

    def node(self, path: str, state: object) -> AbstractContextManager[None]:
        """Wraps the call of a node's function."""
        if (current := current_try.get()) is not None:
            current.path = path
        return _UNSEEN

    def model(self, call: ModelCall) -> AbstractContextManager[None]:
        return _UNSEEN

    def remote_tool(self, call: RemoteCall) -> AbstractContextManager[None]:
        return _UNSEEN
