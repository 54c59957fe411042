"""Sends the harness's model requests to a script, so that none leaves the machine."""

from collections.abc import Callable
from contextlib import ExitStack

from perdure.standin import Reply, Request, StandIn
from perdure_activities.models.endpoints import Endpoint
from perdure_activities.models.gateway import ModelGateway
from perdure_protocol.errors import PermanentError
from perdure_protocol.usage import Usage
from perdure_strategies.agents.models import ModelReply, ModelRequest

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
        return await super().complete(request, on_text, on_usage, deadline)

    def _route(self, endpoint: Endpoint) -> Endpoint:
        """Every model is asked in Chat Completions, but still counts as its own provider's."""
        assert self._standin is not None
        return Endpoint("chat", self._standin.url, headers=endpoint.headers)

    async def aclose(self) -> None:
        with self._stack:
            await super().aclose()
