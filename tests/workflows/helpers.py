"""Reaches under the Harness's client, to the formats and the signals that the machine sees."""

from perdure_protocol import wire
from perdure_protocol.formats import FORMAT


def write_format(harness, format):
    harness._connection.format = harness._server.writes = format


def upgrade_workers(harness):
    harness._server.writes = FORMAT


def machine_run(harness, run):
    return harness._server.latest[run.id].machine.run


def signal(harness, run, name, **body):
    harness._server.latest[run.id].signal(name, [wire.encode(body).payload])


def history_length(harness):
    return sum(len(execution.history) for execution in harness._server.executions.values())


async def statuses(run):
    return [effect.status for effect in await run.effects()]
