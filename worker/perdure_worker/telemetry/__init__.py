"""Records traces, metrics and logs through OpenTelemetry, which is imported only when in use.

`environment` sets up providers for the CLI. `recorder` writes to whichever providers are set:
`steps` and `genai` report what this process does, and `runs` reports what history records.
"""

import sys


def in_use() -> bool:
    """Whether this process has a provider of traces or of metrics."""
    return has_provider("trace") or has_provider("metrics")


def has_provider(api: str) -> bool:
    """`api` is "trace", "metrics" or "logs". If it was never imported, it has no provider."""
    if (module := sys.modules.get(f"opentelemetry.{api}")) is None:
        return False
    noun = {"trace": "tracer", "metrics": "meter", "logs": "logger"}[api]
    provider = getattr(module, f"get_{noun}_provider")()
    # The API's own providers are placeholders, which record nothing.
    return not type(provider).__module__.startswith(module.__name__)
