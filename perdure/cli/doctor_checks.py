"""The checks behind `perdure doctor`. They start no server, install nothing and spend no tokens."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Sequence

from temporalio.client import Client

from perdure.cli import doctor_models, doctor_queues
from perdure.cli.doctor_finding import Finding
from perdure.cli.status_output import count
from perdure_protocol.errors import PerdureError
from perdure_protocol.formats import FORMAT, SETTING, configured_format, format_read_by
from perdure_protocol.manifest import Manifest
from perdure_store import Keyring, open_store
from perdure_strategies.agents.models import Model
from perdure_workflows.runs import listing
from perdure_workflows.temporal import binary, search_attributes
from perdure_workflows.temporal.connection import configured_address, connect_temporal
from perdure_workflows.temporal.embedded import EmbeddedServer
from perdure_workflows.temporal.visibility import workers

_STORE_TIMEOUT_S = 15
_RUNS_LOOKED_AT = 1_000


async def examine(
    models: Sequence[Model] = (), manifests: Sequence[Manifest] = ()
) -> AsyncIterator[Finding]:
    keys, about_keys = _keys()
    embedded = EmbeddedServer()
    temporal, about_server = await _server(embedded, keys)
    yield _binary(needed=about_server.result == "skipped")
    yield about_server
    yield await _search_attributes(temporal)
    running = embedded.info()
    on_embedded = temporal and running and _address(temporal) == running.address
    yield await _store(embedded.store_url if on_embedded else None)
    yield about_keys
    for finding in await doctor_models.examine(models):
        yield finding
    yield await _workers(temporal)
    for finding in await doctor_queues.examine(temporal, manifests) if temporal else ():
        yield finding
    yield await _format(temporal)


def _address(temporal: Client) -> str:
    return temporal.service_client.config.target_host


def _binary(*, needed: bool) -> Finding:
    try:
        found = binary.find_temporal()
    except PerdureError as error:
        return Finding("binary", "failed", str(error))
    if found:
        return Finding("binary", "ok", str(found))
    if not needed:
        return Finding("binary", "skipped", "Not found. Only the embedded server needs it.")
    return Finding(
        "binary",
        "warning",
        f"There is no `temporal` on PATH. The first command installs it in "
        f"{binary.cache_folder()}. To use your own, set {binary.SETTING}.",
    )


async def _server(embedded: EmbeddedServer, keys: Keyring | None) -> tuple[Client | None, Finding]:
    try:
        configured, running = configured_address(), embedded.info()
        if configured:
            temporal = await connect_temporal(keys=keys)
            detail = f"{configured}, namespace {temporal.namespace}."
        elif running:
            temporal = await connect_temporal(
                address=running.address, namespace="default", keys=keys
            )
            detail = f"Embedded, at {running.address}. Its UI is at {running.ui_url}."
        else:
            detail = (
                "The embedded server is not running. The first command that needs it starts it."
            )
            return None, Finding("server", "skipped", detail)
    except PerdureError as error:
        return None, Finding("server", "failed", str(error))
    return temporal, Finding("server", "ok", detail)


async def _search_attributes(temporal: Client | None) -> Finding:
    check = "search attributes"
    if temporal is None:
        return Finding(check, "skipped", "There is no server to ask.")
    try:
        groups = search_attributes.OF_STATUS, search_attributes.OF_LABELS
        has = search_attributes.has_search_attributes
        if not (missing := [each for each in groups if not await has(temporal, each)]):
            return Finding(check, "ok", "Registered.")
    except PerdureError as error:
        return Finding(check, "failed", str(error))
    mend = search_attributes.search_attributes_mend(temporal.namespace, *missing)
    return Finding(check, "warning", f"Missing. A worker registers them where it may. {mend}")


async def _store(default: str | None) -> Finding:
    url = os.environ.get("PERDURE_STORE") or default
    if url is None:
        return Finding(
            "store",
            "skipped",
            "PERDURE_STORE is not set. The embedded server brings its own. On another, large "
            "values, memory and live output need it.",
        )
    try:
        async with asyncio.timeout(_STORE_TIMEOUT_S):
            await open_store(url).records("doctor/")
    except PerdureError as error:
        return Finding("store", "failed", str(error))
    except TimeoutError:
        return Finding(
            "store", "failed", f"No answer in {_STORE_TIMEOUT_S} s. Check PERDURE_STORE."
        )
    # The rest of a server's URL may hold a password.
    named = url if url.startswith("sqlite") else url.partition(":")[0]
    return Finding("store", "ok", named)


def _keys() -> tuple[Keyring | None, Finding]:
    try:
        keys = Keyring.from_env()
    except PerdureError as error:
        return None, Finding("keys", "failed", str(error))
    if keys is None:
        detail = (
            "Nothing is encrypted. To encrypt, set PERDURE_KEYS to what `perdure keygen` prints."
        )
        return None, Finding("keys", "skipped", detail)
    return keys, Finding("keys", "ok", f"{count(len(keys.ids), 'key')}; '{keys.ids[0]}' encrypts.")


async def _workers(temporal: Client | None) -> Finding:
    if temporal is None:
        return Finding("workers", "skipped", "There is no server to ask.")
    runs: Counter[str] = Counter()
    blocked = False
    try:
        async for run in listing.summaries(temporal, listing.Filter(only_open=True)):
            if "PERDURE_KEYS" in (run.reason or ""):  # Its summary could not be read.
                return Finding("workers", "failed", f"Run {run.id}: {run.reason}")
            runs[run.strategy] += 1
            blocked |= run.status == "blocked"
            if runs.total() == _RUNS_LOOKED_AT:
                break
        serving = {name: len(await workers(temporal, name)) for name in sorted(runs)}
    except PerdureError as error:
        return Finding("workers", "failed", str(error))
    said = [
        f"'{name}' has {count(runs[name], 'open run')}, and had {count(number, 'worker')} in "
        "the last minute."
        for name, number in serving.items()
    ]
    mends = [] if all(serving.values()) else ["Start one with `perdure worker TARGET`."]
    mends += ["Some runs are blocked: see `perdure list --status blocked`."] if blocked else []
    detail = " ".join(said + mends) or "No run is open."
    return Finding("workers", "warning" if mends else "ok", detail)


async def _format(temporal: Client | None) -> Finding:
    try:
        writes = configured_format()
        runs, serving = await _formats_in_use(temporal) if temporal else ({}, set())
    except PerdureError as error:
        return Finding("format", "failed", str(error))
    said = [f"This Perdure writes format {writes}, and reads up to {FORMAT}."]
    for format, ids in sorted(runs.items()):
        named = f", such as {', '.join(ids[:5])}" if format != writes else ""
        said.append(f"Format {format} has {count(len(ids), 'open run')}{named}.")
    needed = max([writes, *runs])
    if older := sorted(worker for worker in serving if format_read_by(worker) < needed):
        said.append(
            f"{count(len(older), 'worker')} of the last minute cannot read format {needed}: "
            f"{', '.join(older[:5])}. Upgrade Perdure there, or else set {SETTING} on the others."
        )
    return Finding("format", "warning" if older else "ok", " ".join(said))


async def _formats_in_use(temporal: Client) -> tuple[dict[int, list[str]], set[str]]:
    """The open runs by format, and the workers of their strategies."""
    runs: dict[int, list[str]] = {}
    strategies = set()
    async for run in listing.summaries(temporal, listing.Filter(only_open=True)):
        runs.setdefault(run.format, []).append(run.id)
        strategies.add(run.strategy)
    return runs, {worker for name in strategies for worker in await workers(temporal, name)}
