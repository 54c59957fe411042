"""Provides the plugin that serves strategies from the user's own Temporal worker."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Unpack

from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig

from perdure_protocol.formats import worker_identity
from perdure_store import open_blob_store
from perdure_store.interface import Store
from perdure_store.keys import Keyring
from perdure_strategies.graph.builder import Graph
from perdure_worker.service import Service, WorkerOptions
from perdure_workflows.resets import ResetRunner
from perdure_workflows.temporal.connection import with_keys
from perdure_workflows.temporal.large_payloads import with_overflow


class Plugin(SimplePlugin):
    """Pass it in a Temporal worker's `plugins`. The strategies start and stop with that worker.

    A strategy's task queue is its name. One named as the worker's queue is served by that worker
    itself, and each of the others by a worker of its own beside it. The store and the keys are
    those of the environment, unless `store` is given.
    """

    def __init__(
        self,
        strategies: Sequence[Graph[Any, Any]],
        *,
        store: Store | str | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        super().__init__("perdure")
        self._keys = Keyring.from_env()
        self._blobs = open_blob_store(store, self._keys)
        self._service = Service(strategies, self._blobs, options)

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        queue = config.get("task_queue", "")
        hosted = queue in self._service.own_queues
        busy = any(
            config.get(kind) for kind in ("workflows", "activities", "nexus_service_handlers")
        )
        if (busy and not hosted) or not self._service.own_queues:
            return config
        # Temporal refuses to start a worker with nothing to run, so an empty one hosts a strategy.
        name = queue if hosted else self._service.own_queues[0]
        deployment = config.get("deployment_config")
        versioned = deployment is not None and deployment.use_worker_versioning
        own = self._service.config(name, versioned=versioned)
        merged = config | own
        merged["client"] = self._equipped(config["client"])
        merged["identity"] = worker_identity(config.get("identity") or config["client"].identity)
        merged["workflows"] = [*config.get("workflows", ()), *own["workflows"]]
        merged["activities"] = [*config.get("activities", ()), *own["activities"]]
        merged["interceptors"] = [*config.get("interceptors", ()), *own["interceptors"]]
        runner = config.get("unsandboxed_workflow_runner")
        merged["unsandboxed_workflow_runner"] = ResetRunner(runner)
        # Keep the user's concurrency limits. With a tuner, Temporal accepts no such limits at all.
        if config.get("tuner") or config.get("max_concurrent_activities"):
            merged["max_concurrent_activities"] = config.get("max_concurrent_activities")
        if config.get("tuner") or config.get("max_concurrent_workflow_tasks"):
            merged["max_concurrent_workflow_tasks"] = config.get("max_concurrent_workflow_tasks")
        return merged

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        others = [name for name in self._service.own_queues if name != worker.task_queue]
        async with self._service.serving(self._equipped(worker.client), others):
            await next(worker)

    def _equipped(self, client: Client) -> Client:
        return with_overflow(with_keys(client, self._keys), self._blobs)
