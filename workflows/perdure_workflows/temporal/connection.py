"""Connects to Temporal as its own tools do: by their environment variables and profiles."""

import asyncio
import dataclasses
from datetime import timedelta
from functools import partial

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.converter import DataConverter, DefaultFailureConverter
from temporalio.envconfig import ClientConfigProfile
from temporalio.service import GrpcCompression, RPCError, RPCStatusCode

from perdure_protocol.errors import Unavailable
from perdure_store.keys import Keyring
from perdure_workflows.temporal.encryption import data_converter
from perdure_workflows.temporal.fresh_runtime import on_own_runtime
from perdure_workflows.temporal.ports import is_loopback
from perdure_workflows.temporal.reconnecting import Reconnecting, root_cause

CONNECT_TIMEOUT_S = 5.0


def configured_address(profile: str | None = None) -> str | None:
    return _load_profile(profile).address or None


async def connect_temporal(
    *,
    address: str | None = None,
    namespace: str | None = None,
    profile: str | None = None,
    keys: Keyring | None,
) -> Client:
    """Connects, and checks that the namespace exists. Arguments override the environment."""
    settings = _load_profile(profile)
    address = address or settings.address
    namespace = namespace or settings.namespace or "default"
    if not address:
        raise Unavailable(
            "No Temporal server is named. Set TEMPORAL_ADDRESS, or run `perdure server start`."
        )
    try:
        config = settings.to_client_connect_config()
    except OSError as error:
        raise Unavailable(
            f"Cannot read a TLS file for Temporal: {error}. Check the TEMPORAL_TLS_* settings."
        ) from error
    config["target_host"] = address
    config["namespace"] = namespace
    connect = partial(
        Client.connect,
        **config,
        data_converter=data_converter(keys),
        grpc_compression=compression_for(address),
    )

    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            client = await on_own_runtime(connect)
    except (RuntimeError, ValueError, TimeoutError) as error:
        raise _unreachable(address, root_cause(error, CONNECT_TIMEOUT_S)) from error
    await _check_namespace(client, address)
    copy = client.config(active_config=True)
    copy["service_client"] = Reconnecting(client.service_client)  # So that it works after a fork.
    return Client(**copy)


def compression_for(address: str) -> GrpcCompression:
    """Turns gzip off on loopback, where it costs both ends time and saves no network traffic."""
    host = address.rpartition(":")[0].strip("[]")
    return GrpcCompression.NONE if is_loopback(host) else GrpcCompression.GZIP


def with_keys(client: Client, keys: Keyring | None) -> Client:
    """Makes a user's client encrypt with these keys, unless it has a codec of its own."""
    if client.data_converter.payload_codec is not None:
        return client
    encrypting, own = data_converter(keys), client.data_converter
    if own.failure_converter_class is DefaultFailureConverter:
        own = dataclasses.replace(own, failure_converter_class=encrypting.failure_converter_class)
    return with_converter(client, dataclasses.replace(own, payload_codec=encrypting.payload_codec))


def with_converter(client: Client, converter: DataConverter) -> Client:
    config = client.config(active_config=True)
    config["plugins"] = []  # The active configuration already includes their changes.
    config["data_converter"] = converter
    return Client(**config)


def _load_profile(profile: str | None) -> ClientConfigProfile:
    try:
        return ClientConfigProfile.load(profile)
    except (RuntimeError, ValueError) as error:
        raise Unavailable(
            f"Cannot load Temporal's settings: {error}. "
            "Check TEMPORAL_PROFILE and TEMPORAL_CONFIG_FILE, or run `temporal config list`."
        ) from error


async def _check_namespace(client: Client, address: str) -> None:
    try:
        await client.workflow_service.describe_namespace(
            DescribeNamespaceRequest(namespace=client.namespace),
            timeout=timedelta(seconds=CONNECT_TIMEOUT_S),
        )
    except RPCError as error:
        match error.status:
            case RPCStatusCode.NOT_FOUND:
                raise Unavailable(
                    f"Temporal at {address} has no namespace '{client.namespace}'. Set "
                    "TEMPORAL_NAMESPACE, or run "
                    f"`temporal operator namespace create --namespace {client.namespace}`."
                ) from error
            case RPCStatusCode.UNAUTHENTICATED | RPCStatusCode.PERMISSION_DENIED:
                raise Unavailable(
                    f"Temporal at {address} refused access to namespace '{client.namespace}': "
                    f"{error.message}. Check TEMPORAL_NAMESPACE, and TEMPORAL_API_KEY or the "
                    "TLS certificate."
                ) from error
            case _:
                raise _unreachable(address, error.message) from error


def _unreachable(address: str, cause: str) -> Unavailable:
    return Unavailable(
        f"Cannot reach Temporal at {address}: {cause}. "
        "Start that server, or check TEMPORAL_ADDRESS and the TLS settings."
    )
