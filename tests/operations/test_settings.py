"""What the OTEL_* variables turn on in the command, and what their absence costs."""

import pytest

from perdure import InvalidValue, Unavailable
from perdure_worker.telemetry import environment, in_use
from perdure_worker.telemetry.environment import telemetry_from_environment
from tests.operations.collector import the_root

LOADED = """
    import os, sys
    from pydantic import BaseModel
    from perdure import END, START, Strategy

    class Seen(BaseModel):
        modules: list[str] = []

    strategy = Strategy(os.environ["STRATEGY"], Seen)

    @strategy.node
    def look(state: Seen) -> None:
        state.modules = [name for name in sys.modules if name.startswith("opentelemetry")]

    strategy.chain(START, look, END)
"""
OWN_PROVIDER = """
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider, export

    provider = TracerProvider(resource=Resource({"service.name": "mine"}))
    provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
"""


async def test_with_nothing_set_a_run_never_imports_opentelemetry(project):
    done = await project.perdure("run", project.write("loaded.py", LOADED), "--input", "{}")
    assert done.json == {"modules": []}, done.err


async def test_run_keeps_a_users_provider_sets_up_the_rest_and_flushes_at_exit(project, collector):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]}
    file = project.write("own.py", LOADED + OWN_PROVIDER)
    done = await project.perdure("run", file, "--input", "{}", env=env)
    assert done.code == 0 and "Overriding" not in done.err, done.err
    assert the_root(collector.spans).resource == {"service.name": "mine"}
    assert (len(collector.named("step look")), collector.total("perdure.steps")) == (1, 1)


@pytest.mark.parametrize(
    "more",
    [
        {"OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"},
    ],
)
def test_it_can_be_turned_off_with_an_endpoint_set(monkeypatch, collector, more):
    for variable, value in (collector.env | more).items():
        monkeypatch.setenv(variable, value)
    with telemetry_from_environment("test"):
        assert not in_use()


@pytest.mark.parametrize(
    ("variable", "value", "mend"),
    [
        ("OTEL_TRACES_EXPORTER", "jager", "use otlp, console or none"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "http/protobuf or grpc"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "no-scheme", "must begin with http://"),
    ],
)
def test_a_bad_setting_is_refused_with_its_mend(monkeypatch, collector, variable, value, mend):
    for each in (collector.env | {variable: value}).items():
        monkeypatch.setenv(*each)
    with pytest.raises(InvalidValue, match=mend), telemetry_from_environment("test"):
        pass


def test_a_missing_exporter_names_its_extra(monkeypatch, collector):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"])
    monkeypatch.setattr(environment, "entry_points", lambda **which: [])
    with pytest.raises(Unavailable, match=r"perdure\[otel\]"), telemetry_from_environment("test"):
        pass
