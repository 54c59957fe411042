"""A tape is all that one machine was given, with what it gave back, as plain JSON."""

import json
import lzma
from contextlib import contextmanager
from hashlib import sha256
from unittest.mock import patch

from perdure_protocol import events
from perdure_workflows.machine.core import Machine
from perdure_workflows.machine.outputs import Abandon, Close, Continue, Publish, Schedule, SetTimer

_WHOLE_JOB_BYTES = 20_000


def save(file, value):
    text = json.dumps(value, separators=(",", ":"))
    file.write_bytes(lzma.compress(text.encode(), preset=9 | lzma.PRESET_EXTREME))


def load(file):
    return json.loads(lzma.decompress(file.read_bytes()))


def says_all_of(now, then):
    """Whether two JSON values are equal, but for keys that only the first has."""
    if isinstance(now, dict) and isinstance(then, dict):
        return all(key in now and says_all_of(now[key], then[key]) for key in then)
    if isinstance(now, list) and isinstance(then, list):
        return len(now) == len(then) and all(map(says_all_of, now, then))
    return now == then


def play(machine, event):
    """Feeds one event, and returns what came of it."""
    outputs = Machine.handle(machine, event)
    written = [_written(output) for output in outputs]
    if isinstance(event, events.Signaled):
        command, verdict = next(reversed(machine.run.verdicts.items()))
        written.append(["verdict", command, verdict.model_dump(exclude_defaults=True)])
    return outputs, json.loads(json.dumps(written))


def _written(output):
    match output:
        case Schedule():
            large = len(output.data) > _WHOLE_JOB_BYTES
            text = sha256(output.data).hexdigest() if large else output.data.decode()
            return ["job", output.job.name, output.eager, text]
        case Abandon():
            return ["abandon", output._asdict()]
        case SetTimer():
            return ["timer", output._asdict()]
        case Publish():
            return ["publish", output.searchable, output.summary.to_json()]
        case Continue():
            return ["continue", output.opening.to_json()]
        case Close():
            return ["close", output.ending.to_json()]
    return ["log", output.to_json()]


@contextmanager
def recording(name, tapes):
    """Adds to `tapes` one for each execution that the in-memory server runs meanwhile."""
    machines = []

    class Taped(Machine):
        def __init__(self, run_id):
            super().__init__(run_id)
            self.turns = []
            machines.append(self)

        def handle(self, event):
            [given] = events.Archive(format=1, events=[event]).to_json()["events"]
            outputs, written = play(self, event)
            self.turns.append([json.loads(json.dumps(given)), written])
            return outputs

    with patch("perdure.testing.execution.Machine", Taped):
        yield
    tapes += [
        {"name": f"{name}/{number}", "id": each.id, "turns": each.turns, "run": each.run.to_json()}
        for number, each in enumerate(machines)
        if each.turns
    ]
