"""Asks a model, and then its fallbacks. It never retries, because the run does."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from perdure_activities.models import origins
from perdure_activities.models.adapter import Prompt
from perdure_activities.models.connections import Connections
from perdure_activities.models.endpoints import Endpoint
from perdure_activities.models.exchange import Exchange, Hung
from perdure_activities.models.outputs import ways_to_ask
from perdure_activities.models.tokens import priced
from perdure_activities.models.workarounds import Lessons, Negotiation
from perdure_activities.observer import ModelCall, Observer, current_try
from perdure_protocol.errors import PermanentError, RetryAfter
from perdure_protocol.format1_rules import Rule, without_token_details
from perdure_protocol.usage import Usage
from perdure_strategies.agents.models import (
    Model,
    ModelFault,
    ModelRefused,
    ModelReply,
    ModelRequest,
    Restart,
    with_fallbacks,
)

logger = logging.getLogger("perdure.models")

_FAULTS = (ModelFault, RetryAfter, PermanentError)


@dataclass
class _Asking:
    """One call of `complete`, as it goes from model to model."""

    request: ModelRequest
    on_text: Callable[[str], None] | None
    on_usage: Callable[[Usage], None] | None
    deadline: float | None
    models_left: int
    text_was_shown: bool = False

    def patience(self) -> float | None:
        """How long a model may be silent: an equal share of the time, with those after it."""
        if self.deadline is None or self.models_left == 1:
            return None
        return max(self.deadline - asyncio.get_running_loop().time(), 0) / self.models_left


class ModelGateway:
    """A worker's connections to model servers, and what it has learned of each model."""

    def __init__(self) -> None:
        self._connections = Connections()
        self._lessons: defaultdict[tuple[str, str], Lessons] = defaultdict(Lessons)
        self.observer = Observer()

    async def complete(
        self,
        request: ModelRequest,
        on_text: Callable[[str], None] | None = None,
        on_usage: Callable[[Usage], None] | None = None,
        deadline: float | None = None,
    ) -> ModelReply:
        """Asks the request's model, then each fallback in turn until one succeeds.

        With `on_text`, the reply is streamed to it. `on_usage` is called for every request, even
        one that ends in an exception. `deadline` is the loop's time when the attempt ends.

        Raises:
            ModelFault: Another attempt may succeed.
            RetryAfter: The server asked for a wait.
            PermanentError: No attempt will succeed until someone fixes the cause.
        """
        models = with_fallbacks(request.model)
        asking = _Asking(request, on_text, on_usage, deadline, len(models))
        faults: list[Exception] = []
        for model in models:
            if faults:
                logger.warning("%s Asking '%s' instead.", faults[-1], model.name)
            try:
                return await self._ask(asking, model)
            except ModelRefused:
                raise  # A refusal is not an outage, so no fallback is asked.
            except _FAULTS as fault:
                faults.append(fault)
            if on_text and asking.text_was_shown:
                # A stream that broke has just been working, so a retry asks the same model. One
                # that hung has used up its time, and might again.
                if not isinstance(faults[-1], Hung):
                    break
                on_text(Restart())
            asking.models_left, asking.text_was_shown = asking.models_left - 1, False
        # Prefer a retryable error: the run blocks only if every model failed permanently.
        worst = min(faults, key=lambda fault: isinstance(fault, PermanentError))
        worst.args = (" ".join(map(str, faults)),)
        raise ModelFault(*worst.args) if isinstance(worst, Hung) else worst

    async def aclose(self) -> None:
        await self._connections.aclose()

    def _route(self, endpoint: Endpoint) -> Endpoint:
        """Where a request for that endpoint is sent. The testing kit sends it elsewhere."""
        return endpoint

    async def _ask(self, asking: _Asking, model: Model) -> ModelReply:
        """Asks one model, changing the request's form for as long as a refusal says how."""
        request, endpoint = asking.request, Endpoint.of(model)
        provider = endpoint.provider(model)
        adapter = await self._connections.to(self._route(endpoint), model)
        # Older releases marked no reply. They spoke Chat Completions, mostly to the first model.
        owns_unmarked = adapter.endpoint.api == "chat" and (
            model is request.model or provider == Endpoint.of(request.model).provider(request.model)
        )
        messages = origins.for_provider(request.messages, provider, owns_unmarked=owns_unmarked)
        negotiation = Negotiation(
            Prompt(
                model.name, model.settings, messages, request.tools, stream=bool(asking.on_text)
            ),
            ways_to_ask(request, model, adapter),
            self._lessons[provider, model.name],
        )
        while True:
            exchange = Exchange(model, endpoint, asking.on_text, asking.patience)
            try:
                with self._recorded(asking, exchange) as call:
                    call.reply = await exchange.run(adapter, negotiation)
            except _FAULTS as fault:
                change = not exchange.text_was_shown and negotiation.concede(exchange.refusal)
                if not change:
                    raise
                logger.info("%s Sending it again, with %s.", fault, change)
            else:
                negotiation.succeeded()
                # A worker of format 1 would send the mark on. None can run a Model with an `api`.
                if model.api or _applies(Rule.REPLY_ORIGINS):
                    origins.mark(call.reply.message, provider, exchange.parts)
                return call.reply

    @contextmanager
    def _recorded(self, asking: _Asking, exchange: Exchange) -> Iterator[ModelCall]:
        """Tells the run and its telemetry of one request, however that ends."""
        model, endpoint, progress = exchange.model, exchange.endpoint, exchange.progress
        call = ModelCall(asking.request, model, endpoint.api, endpoint.url, bool(asking.on_text))
        with self.observer.model(call):
            try:
                yield call
            finally:
                call.response_id, call.response_model = (
                    progress.response_id,
                    progress.response_model,
                )
                call.finish_reason = progress.finish_reason
                call.usage = usage = priced(progress.usage, model.prices)
                asking.text_was_shown = exchange.text_was_shown
                if asking.on_usage:
                    detailed = _applies(Rule.TOKEN_DETAILS)
                    asking.on_usage(usage if detailed else without_token_details(usage))


def _applies(rule: Rule) -> bool:
    """Whether the job at hand is under that rule."""
    return (current := current_try.get()) is None or rule.applies(current.job)
