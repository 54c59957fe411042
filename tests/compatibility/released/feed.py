"""Feeds recorded events to the machine of the release, by the names that it has there."""

import json
import lzma
import sys

from perdure_workflows.machine.events import Archive

from perdure_workflows.machine.core import Machine

for file in sys.argv[1:]:
    with lzma.open(file) as tapes:
        for tape in json.load(tapes):
            machine = Machine(tape["id"])
            for event in Archive(format=1, events=[given for given, _ in tape["turns"]]).events:
                machine.handle(event)
