"""Connects to Temporal again in a forked child, where a connection has lost its threads."""

import asyncio
import dataclasses
import re
import socket
from collections.abc import Mapping
from typing import Any

from temporalio.service import RPCError, RPCStatusCode, ServiceClient

from perdure_workflows.temporal.fresh_runtime import is_inherited, keep_in_children, renew_runtime

_TIMEOUT_S = 5.0


class Reconnecting(ServiceClient):
    """Passes calls on to a service, which it replaces if that was inherited across a fork."""

    def __init__(self, service: ServiceClient) -> None:
        super().__init__(service.config)
        self._use(service)

    def _use(self, service: ServiceClient) -> None:
        self._service, self.config = service, service.config
        keep_in_children(service)

    @property
    def worker_service_client(self) -> Any:
        return self._service.worker_service_client

    def update_rpc_metadata(self, metadata: Mapping[str, str | bytes]) -> None:
        self._service.update_rpc_metadata(metadata)

    def update_api_key(self, api_key: str | None) -> None:
        self._service.update_api_key(api_key)

    async def _rpc_call(self, *arguments: Any, **options: Any) -> Any:
        service = self._service
        try:
            return await service._rpc_call(*arguments, **options)
        except AssertionError as error:
            if not is_inherited(error):
                raise
        fresh = await self._connect()
        if self._service is service:  # Or else another call was quicker.
            self._use(fresh)
        return await self._service._rpc_call(*arguments, **options)

    async def _connect(self) -> ServiceClient:
        # The default identity holds the pid, and an empty one is given the default anew.
        identity = re.sub(rf"^\d+@{re.escape(socket.gethostname())}$", "", self.config.identity)
        config = dataclasses.replace(self.config, identity=identity, runtime=None, lazy=False)
        renew_runtime()
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await ServiceClient.connect(config)
        except (RuntimeError, TimeoutError) as error:
            message = f"cannot connect to {config.target_host}: {root_cause(error, _TIMEOUT_S)}"
            raise RPCError(message, RPCStatusCode.UNAVAILABLE, b"") from error


def root_cause(error: Exception, timeout_s: float) -> str:
    """Why a connection failed."""
    if isinstance(error, TimeoutError):
        return f"no answer in {timeout_s:g} s"
    # The SDK's core prints nested Rust errors, of which the last quoted text is the innermost.
    quoted: list[str] = re.findall(r'"([^"]+)"', str(error))
    return quoted[-1] if quoted else str(error)
