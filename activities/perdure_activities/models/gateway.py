"""Asks a model, and then its fallbacks. It never retries, because the run does."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from perdure_activities.models import origins
from perdure_activities.models.adapter import Adapter, Prompt
from perdure_activities.models.connections import Connections
from perdure_activities.models.endpoints import Endpoint
from perdure_activities.models.exchange import Exchange
from perdure_activities.models.outputs import ways_to_ask
from perdure_activities.models.race import FAULTS, Heard, Race
from perdure_activities.models.tokens import estimated, priced
from perdure_activities.models.turns import with_valid_names
from perdure_activities.models.workarounds import Lessons, Negotiation
from perdure_activities.observer import ModelCall, Observer, current_try
from perdure_protocol.format1_rules import Rule, without_token_details
from perdure_protocol.usage import Usage
from perdure_strategies.agents.models import (
    Model,
    ModelReply,
    ModelRequest,
    with_fallbacks,
)

logger = logging.getLogger("perdure.models")

_NOTABLE_SHARE = 0.25


@dataclass(frozen=True)
class _Asking:
    """One call of `complete`."""

    request: ModelRequest
    stream: bool
    on_usage: Callable[[Usage], None] | None
    deadline: float | None


class ModelGateway:
    """A worker's connections to model servers, and what it has learned of each model."""

    def __init__(self) -> None:
        self._connections = Connections()
        self._lessons: defaultdict[tuple[str, str], Lessons] = defaultdict(Lessons)
        self._uncounted: set[str] = set()
        self.observer = Observer()

    async def complete(
        self,
        request: ModelRequest,
        on_text: Callable[[str], None] | None = None,
        on_usage: Callable[[Usage], None] | None = None,
        deadline: float | None = None,
    ) -> ModelReply:
        """Asks the request's model, and its fallbacks if it fails or is silent.

        With `on_text`, the reply is streamed to it. `on_usage` is called for every request, even
        one that ends in an exception. `deadline` is the loop's time when the attempt ends.

        Raises:
            ModelFault: Another attempt may succeed.
            RetryAfter: The server asked for a wait.
            PermanentError: No attempt will succeed until someone fixes the cause.
        """
        ask = partial(self._ask, _Asking(request, bool(on_text), on_usage, deadline))
        return await Race(with_fallbacks(request.model), ask, on_text, deadline).run()

    async def aclose(self) -> None:
        await self._connections.aclose()

    def _route(self, endpoint: Endpoint) -> Endpoint:
        """Where a request for that endpoint is sent. The testing kit sends it elsewhere."""
        return endpoint

    async def _connect(self, model: Model, endpoint: Endpoint, deadline: float | None) -> Adapter:
        now = asyncio.get_running_loop().time
        began = now()
        try:
            return await self._connections.to(self._route(endpoint), model)
        finally:
            if deadline is not None and now() - began > (deadline - began) * _NOTABLE_SHARE > 0:
                logger.warning(
                    "Loading the client for model '%s' took %.1f s of the %.1f s that its node "
                    "had left. A worker does this once. To allow for it, raise `timeout`.",
                    model.name,
                    now() - began,
                    deadline - began,
                )

    async def _ask(self, asking: _Asking, model: Model, heard: Heard) -> ModelReply:
        """Asks one model, changing the request's form for as long as a refusal says how."""
        request, endpoint = asking.request, Endpoint.of(model)
        provider = endpoint.provider(model)
        adapter = await self._connect(model, endpoint, asking.deadline)
        # Older releases marked no reply. They spoke Chat Completions, mostly to the first model.
        owns_unmarked = adapter.endpoint.api == "chat" and (
            model is request.model or provider == Endpoint.of(request.model).provider(request.model)
        )
        messages = origins.for_provider(request.messages, provider, owns_unmarked=owns_unmarked)
        messages = with_valid_names(messages, request.tools)
        prompt = Prompt(model.name, model.settings, messages, request.tools, stream=asking.stream)
        ways = ways_to_ask(request, model, adapter)
        negotiation = Negotiation(prompt, ways, self._lessons[provider, model.name])
        while True:
            exchange = Exchange(model, endpoint, negotiation, heard)
            try:
                with self._recorded(asking, exchange) as call:
                    call.reply = await exchange.run(adapter)
            except FAULTS as fault:
                change = not exchange.text_was_shown and negotiation.concede(exchange.refusal)
                if not change:
                    raise
                logger.info("%s Sending it again, with %s.", fault, change)
            else:
                negotiation.succeeded()
                # A worker of format 1 would send the mark on. None can run a Model with an `api`.
                if model.api or _applies(Rule.REPLY_ORIGINS):
                    origins.mark(
                        call.reply.message,
                        provider,
                        exchange.parts,
                        afresh=negotiation.starts_afresh,
                    )
                return call.reply

    @contextmanager
    def _recorded(self, asking: _Asking, exchange: Exchange) -> Iterator[ModelCall]:
        """Tells the run and its telemetry of one request, however that ends."""
        model, endpoint, progress = exchange.model, exchange.endpoint, exchange.progress
        call = ModelCall(asking.request, model, endpoint.api, endpoint.url, asking.stream)
        with self.observer.model(call):
            try:
                yield call
            finally:
                call.response_id, call.finish_reason = progress.response_id, progress.finish_reason
                call.response_model = progress.response_model
                call.usage = priced(progress.usage, model.prices)
                if asking.on_usage:
                    usage = priced(self._spent(exchange), model.prices)
                    detailed = _applies(Rule.TOKEN_DETAILS)
                    asking.on_usage(usage if detailed else without_token_details(usage))

    def _spent(self, exchange: Exchange) -> Usage:
        """The usage that the server reported. If it wrote a reply and reported none, a guess."""
        usage, name = exchange.progress.usage, exchange.model.name
        if usage.tokens or not exchange.written_chars:
            return usage
        if name not in self._uncounted:
            self._uncounted.add(name)
            logger.warning("Model '%s' reported no usage, so its tokens are estimated.", name)
        return usage + estimated(exchange.prompt, exchange.written_chars)


def _applies(rule: Rule) -> bool:
    """Whether the job at hand is under that rule."""
    return (current := current_try.get()) is None or rule.applies(current.job)
