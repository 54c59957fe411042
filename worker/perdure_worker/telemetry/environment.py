"""Sets up OpenTelemetry's providers for a command, from the standard OTEL_* variables."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import entry_points
from typing import Any

from perdure_protocol.errors import InvalidValue, Unavailable

_PROTOCOLS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_INSTALL = {
    "otlp_proto_http": "pip install 'perdure[otel]'",
    "otlp_proto_grpc": "pip install opentelemetry-exporter-otlp-proto-grpc",
}


@contextmanager
def telemetry_from_environment(service: str) -> Iterator[None]:
    """Exports until the block ends, and then flushes. A provider that is already set stays.

    Enter it after users' modules are imported, since those may set providers of their own.
    """
    wanted = {signal: _exporter_names(signal) for signal in ("traces", "metrics", "logs")}
    with ExitStack() as stack:
        if any(wanted.values()) and _setting("SDK_DISABLED").lower() != "true":
            classes = {
                signal: [_load(signal, name) for name in names] for signal, names in wanted.items()
            }
            from perdure_worker.telemetry import providers

            try:
                providers.install(stack, service, **classes)
            except ValueError as error:
                raise InvalidValue(
                    f"OpenTelemetry refused its settings: {error} Check the OTEL_* variables."
                ) from error
        yield


def _setting(*names: str) -> str:
    return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip() for name in names)), "")


def _otlp_setting(signal: str, name: str) -> str:
    return _setting(f"EXPORTER_OTLP_{signal.upper()}_{name}", f"EXPORTER_OTLP_{name}")


def _exporter_names(signal: str) -> list[str]:
    # An endpoint alone does not turn logs on, since they may hold users' data.
    implied = "otlp" if signal != "logs" and _otlp_setting(signal, "ENDPOINT") else ""
    names = (_setting(f"{signal.upper()}_EXPORTER") or implied).lower().split(",")
    return [name for name in map(str.strip, names) if name not in ("", "none")]


def _load(signal: str, name: str) -> Any:
    if name == "otlp":
        name = _otlp_exporter(signal)
    for entry in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry.load()
    if name in _INSTALL:
        raise Unavailable(
            "The OTEL_* variables ask for OTLP, whose exporter is missing. "
            f"Run `{_INSTALL[name]}`, or set OTEL_SDK_DISABLED=true."
        )
    raise InvalidValue(
        f"OTEL_{signal.upper()}_EXPORTER names '{name}', and no such exporter is installed. "
        "Install its package, or use otlp, console or none."
    )


def _otlp_exporter(signal: str) -> str:
    protocol = _otlp_setting(signal, "PROTOCOL") or "http/protobuf"
    if protocol not in _PROTOCOLS:
        raise InvalidValue(
            f"The OTLP protocol is set to '{protocol}'. Set OTEL_EXPORTER_OTLP_PROTOCOL to "
            f"{' or '.join(_PROTOCOLS)}."
        )
    endpoint = _otlp_setting(signal, "ENDPOINT") or "http://"
    if protocol != "grpc" and not endpoint.lower().startswith(("http://", "https://")):
        raise InvalidValue(
            "The OTLP endpoint must begin with http:// or https://. Set "
            "OTEL_EXPORTER_OTLP_ENDPOINT to a URL such as http://localhost:4318."
        )
    return _PROTOCOLS[protocol]
