"""The `worker` command, which serves strategies."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

from perdure.cli import output
from perdure.cli.base import JsonFlag, Targets, command
from perdure.cli.connect import open_client
from perdure.cli.ctrl_c import stop_signal
from perdure.cli.targets import load_targets

if TYPE_CHECKING:
    from perdure.worker import Worker
    from perdure_worker.service import WorkerOptions

commands = typer.Typer()


def _setting(name: str, metavar: str, help: str) -> Any:
    variable = f"PERDURE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", metavar=metavar, envvar=variable, help=help)


@command(commands)
async def worker(
    targets: Targets,
    queue: Annotated[
        list[str] | None,
        _setting(
            "queue", "NAME", "Serve only this queue. A strategy's own has its name. Repeatable."
        ),
    ] = None,
    heartbeat_timeout: Annotated[
        float | None,
        _setting("heartbeat-timeout", "S", "Silence after which its steps go to another (20)."),
    ] = None,
    sticky_timeout: Annotated[
        float | None,
        _setting("sticky-timeout", "S", "A run's wait for the worker that has it in memory (1)."),
    ] = None,
    graceful_timeout: Annotated[
        float | None,
        _setting("graceful-timeout", "S", "Time for running steps to finish at a stop (25)."),
    ] = None,
    migration_timeout: Annotated[
        float | None, _setting("migration-timeout", "S", "Time for one run's migration (20).")
    ] = None,
    max_concurrent_steps: Annotated[
        int | None, _setting("max-concurrent-steps", "N", "For each queue (100).")
    ] = None,
    max_cached_runs: Annotated[
        int | None, _setting("max-cached-runs", "N", "For each strategy (500).")
    ] = None,
    segment_events: Annotated[
        int | None,
        _setting("segment-events", "N", "Events after which a run begins a new history (500)."),
    ] = None,
    health_port: Annotated[
        int | None, _setting("health-port", "P", "Answer /livez and /readyz on this port.")
    ] = None,
    health_host: Annotated[
        str, _setting("health-host", "HOST", "The address for --health-port.")
    ] = "127.0.0.1",
    log_format: Annotated[
        Literal["text", "json"], _setting("log-format", "text|json", "Of standard error.")
    ] = "text",
    reload: Annotated[
        bool,
        typer.Option("--reload", help="For development: serve the new code after each save."),
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Serve strategies. Their nodes run in this process.

    SIGTERM or Ctrl-C lets running steps finish, and a second one stops at once.
    """
    from perdure_worker.telemetry.logs import tag_log

    given = {
        "heartbeat_timeout": heartbeat_timeout,
        "sticky_timeout": sticky_timeout,
        "graceful_timeout": graceful_timeout,
        "migration_timeout": migration_timeout,
        "max_concurrent_steps": max_concurrent_steps,
        "max_cached_runs": max_cached_runs,
        "segment_events": segment_events,
        "queues": queue or None,
    }
    options = cast("WorkerOptions", {k: v for k, v in given.items() if v is not None})
    output.start_logging(logging.INFO, stamped=True)
    tag_log(as_json=log_format == "json")
    if not reload:
        from perdure.worker import Worker

        until_stopped = partial(_until_signal, json=json)
        return await _serve(targets, options, Worker, until_stopped, health_host, health_port)

    from perdure.cli import reloading

    if (channel := reloading.channel_to_supervisor()) is None:
        return await reloading.supervise(health_host, health_port, json=json)

    from perdure.cli.reloading_worker import Supervised

    return await Supervised(channel, options).run(targets, partial(_serve, targets, options))


async def _serve(
    targets: list[str],
    options: "WorkerOptions",
    make_worker: "Callable[..., Worker]",
    until_stopped: Callable[[str, dict[str, Any]], Awaitable[None]],
    health_host: str = "",
    health_port: int | None = None,
) -> None:
    """Once it serves, `until_stopped` gets the announcement of that, as a line and as JSON."""
    from perdure_strategies.graph.compiler import programs_by_name
    from perdure_worker.health import Probes
    from perdure_worker.queues import served
    from perdure_worker.telemetry.environment import telemetry_from_environment

    strategies, only = load_targets(targets), options.get("queues")
    own, named = served(programs_by_name(strategies), only)  # Before any server starts.
    async with AsyncExitStack() as stack:
        probes = await stack.enter_async_context(Probes(health_host, health_port))
        stack.enter_context(telemetry_from_environment("perdure-worker"))
        client = await open_client()
        address = client.temporal.service_client.config.target_host
        await stack.enter_async_context(make_worker(client, strategies, **options))
        probes.serving(client.temporal)
        names = ", ".join(f"{each.name} (version {each.version})" for each in strategies)
        rated = (f"{e.name} ({e.per_second:g} a second)" if e.per_second else e.name for e in named)
        which = f" Its queues: {', '.join([*own, *rated])}." if only or named else ""
        fields = {
            "message": "Serving",
            "strategies": [{"strategy": each.name, "version": each.version} for each in strategies],
            "address": address,
            "queues": [*own, *(each.name for each in named)],
        }
        await until_stopped(f"Serving {names} from Temporal at {address}.{which}", fields)
        probes.stopping()


async def _until_signal(line: str, fields: dict[str, Any], *, json: bool) -> None:
    stopping = stop_signal()
    if json:
        output.print_json(fields, compact=True)
    else:
        output.say(line)
    await stopping.wait()
    output.note("Stopping once the running steps have finished.")
