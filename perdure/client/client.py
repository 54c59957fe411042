"""The client: a connection to Temporal, with the store and the keys that go with it."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload
from weakref import WeakKeyDictionary

import temporalio.client
from pydantic import BaseModel

from perdure.client import branching, checkpoints, listing, sending
from perdure.client.errors import RunExists
from perdure.client.reading import Reader
from perdure.client.run import Run, as_json, checked_id
from perdure.client.views import RunSummary
from perdure_activities.states import pack
from perdure_activities.store.keys import Keyring
from perdure_activities.store.protocol import Store
from perdure_strategies import limits
from perdure_strategies.compiler import compile_strategy
from perdure_strategies.decisions import ApprovalRequest
from perdure_strategies.errors import InvalidValue
from perdure_strategies.graph import Graph
from perdure_strategies.program import Program
from perdure_strategies.records import FORMAT, Json, deeper_than, digest
from perdure_strategies.usage import Budget
from perdure_worker.connection import configured_address, connect_temporal, with_keys
from perdure_worker.embedded import EmbeddedServer
from perdure_worker.journal import RunNotFound
from perdure_worker.storage import open_vault
from perdure_workflows.machine.events import Opening
from perdure_workflows.machine.standing import State

S = TypeVar("S", bound=BaseModel)

_READ_AT_ONCE = 20


class Client:
    """Get one from `connect` or `embedded`, or wrap a Temporal client of your own.

    The store is `store`, or else PERDURE_STORE. The keys are PERDURE_KEYS.
    """

    def __init__(
        self, temporal: temporalio.client.Client, *, store: Store | str | None = None
    ) -> None:
        self._keys = Keyring.from_env()
        self._vault = open_vault(store, self._keys)
        self._programs: WeakKeyDictionary[Graph[Any, Any], Program] = WeakKeyDictionary()
        self.temporal = with_keys(temporal, self._keys)

    @overload
    async def start(
        self,
        strategy: Graph[S, Any],
        input: S | Mapping[str, Any],
        *,
        id: str | None = ...,
        pinned: bool = ...,
        budget: Budget | None = ...,
    ) -> Run[S]: ...
    @overload
    async def start(
        self,
        strategy: str,
        input: BaseModel | Mapping[str, Any],
        *,
        id: str | None = ...,
        pinned: bool = ...,
        budget: Budget | None = ...,
    ) -> Run[dict[str, Any]]: ...
    async def start(
        self,
        strategy: Graph[Any, Any] | str,
        input: BaseModel | Mapping[str, Any],
        *,
        id: str | None = None,
        pinned: bool = False,
        budget: Budget | None = None,
    ) -> Run[Any]:
        """Needs no worker. The same id and input twice is one run; another input is refused.

        A `pinned` run finishes on the version that it starts on.
        """
        opening = Opening(format=FORMAT, pinned=pinned, budget=budget)
        if isinstance(strategy, str):
            name, state, value = strategy, None, as_json(input)
        else:
            program = self._program(strategy)
            name, state, value = strategy.name, strategy.state, validated(program, input)
            opening.versions = program.manifest.versions
        if deeper_than(value, limits.JSON_DEPTH):
            raise InvalidValue(f"An input may be nested at most {limits.JSON_DEPTH} deep.")
        run_id = checked_id(f"{name}-{sending.new_id()[:10]}" if id is None else id)
        parcel = await pack(value, run_id, self._vault, most=limits.PAYLOAD_BYTES - limits.KB)
        opening.address, opening.origin = parcel.address, digest(value)
        if not await sending.start(self.temporal, name, run_id, parcel.value, opening):
            look = await self._reader(run_id).look()
            if (look.journal.history.strategy, look.run.origin) != (name, opening.origin):
                raise RunExists(
                    f"There already is a run {run_id}, with another input or strategy. Choose "
                    "another id."
                )
        return Run(self, run_id, state)

    def _reader(self, run_id: str) -> Reader:
        return Reader(self.temporal, self._vault, run_id)

    def _program(self, strategy: Graph[Any, Any]) -> Program:
        if strategy not in self._programs:
            self._programs[strategy] = compile_strategy(strategy)
        return self._programs[strategy]

    @overload
    def run(self, id: str) -> Run[dict[str, Any]]: ...
    @overload
    def run(self, id: str, *, state: type[S]) -> Run[S]: ...
    def run(self, id: str, *, state: type[BaseModel] | None = None) -> Run[Any]:
        """A handle on a run. Whether it exists shows when the handle is used."""
        return Run(self, checked_id(id), state)

    def runs(
        self, *, strategy: str | None = None, status: State | None = None, only_open: bool = False
    ) -> AsyncIterator[RunSummary]:
        """Open runs first, and the newest first among them. The list may lag by a second or so."""
        return listing.summaries(
            self.temporal, strategy=strategy, status=status, only_open=only_open
        )

    async def approvals(self, *, strategy: str | None = None) -> AsyncIterator[ApprovalRequest]:
        """The requests that are open now, of the newest runs first."""

        async def requests(run_id: str) -> list[ApprovalRequest]:
            try:
                return (await self._reader(run_id).look()).status().approvals
            except RunNotFound:  # Erased since it was listed.
                return []

        runs = listing.summaries(self.temporal, strategy=strategy, asking=True)
        while batch := [each.id for _ in range(_READ_AT_ONCE) if (each := await anext(runs, None))]:
            for found in await asyncio.gather(*map(requests, batch)):
                for request in found:
                    yield request

    async def import_checkpoint(
        self, document: Mapping[str, Any], *, id: str
    ) -> Run[dict[str, Any]]:
        """Goes on from what `Run.export` gave, as a paused run with the same effect keys."""
        checkpoint = checkpoints.read(document, self._keys)
        await branching.import_checkpoint(self.temporal, self._vault, checkpoint, checked_id(id))
        return self.run(id)


def validated(program: Program, input: BaseModel | Mapping[str, Any]) -> Json:
    model = program.models[""]
    given = None if isinstance(input, model.cls) else as_json(input)
    try:
        return model.save(input)[0] if given is None else model.accept(given)
    except InvalidValue as error:
        raise InvalidValue(f"The input is not a valid {model.cls.__name__}: {error}.") from None


async def connect(
    address: str | None = None,
    *,
    namespace: str | None = None,
    profile: str | None = None,
    store: Store | str | None = None,
) -> Client:
    """Connects to the Temporal that the arguments, the environment or a profile name.

    If none is named, it connects to the embedded server, provided that is running already.
    """
    server = EmbeddedServer()
    address = address or configured_address(profile)
    running = server.info()
    if running is not None and address in (None, running.address):
        address, store = running.address, store or _default_store(server)
    keys = Keyring.from_env()
    temporal = await connect_temporal(
        address=address, namespace=namespace, profile=profile, keys=keys
    )
    return Client(temporal, store=store)


async def embedded(folder: str | Path | None = None, *, store: Store | str | None = None) -> Client:
    """Connects to the embedded server, which it starts in the background if need be.

    The server and its store keep their data in `folder`: by default PERDURE_HOME or `.perdure`.
    """
    server = EmbeddedServer(None if folder is None else Path(folder))
    address = (await server.ensure()).address
    return await connect(address, namespace="default", store=store or _default_store(server))


def _default_store(server: EmbeddedServer) -> str:
    return os.environ.get("PERDURE_STORE") or server.store_url
