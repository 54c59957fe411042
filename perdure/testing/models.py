"""Sends the harness's model requests to a script, so that none leaves the machine."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from perdure.standin import Reply, Request, StandIn
from perdure_activities.models.gateway import ModelGateway
from perdure_protocol.errors import PermanentError
from perdure_protocol.usage import Usage
from perdure_strategies.agents.models import Model, ModelReply, ModelRequest

Script = Callable[[Request], Reply]


class ScriptedGateway(ModelGateway):
    """The real gateway over a stand-in, so that replies are parsed as a real server's are."""

    def __init__(self, script: Script | None) -> None:
        super().__init__()
        self.script = script
        self._standin: StandIn | None = None
        self._stack = ExitStack()

    async def complete(
        self,
        request: ModelRequest,
        on_text: Callable[[str], None] | None = None,
        on_usage: Callable[[Usage], None] | None = None,
        deadline: float | None = None,
    ) -> ModelReply:
        if self.script is None:
            raise PermanentError("the harness asks no real model. Give it a script, as model=")
        self._standin = self._standin or self._stack.enter_context(StandIn(self.script))
        self._standin.script = self.script
        request = replace(request, model=_moved(request.model, self._standin.url))
        return await super().complete(request, on_text, on_usage, deadline)

    async def aclose(self) -> None:
        with self._stack:
            await super().aclose()


def _moved(model: Model, url: str) -> Model:
    fallback = _moved(Model.of(model.fallback), url) if model.fallback else None
    return replace(model, base_url=url, api_key_env=None, fallback=fallback)
