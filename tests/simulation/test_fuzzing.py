"""Mangled commands, starts, answers and checkpoints: only a refusal may come of them."""

import copy
import json
import random
from collections import Counter

import pytest
from temporalio.api.common.v1 import Payload

from perdure import PerdureError, Unavailable
from perdure.testing import Harness
from perdure_protocol import checkpoint_file, file_envelope, wire
from perdure_protocol.commands import SIGNALS
from perdure_protocol.jobs import Job
from perdure_protocol.run import Run
from perdure_store.keys import Keyring
from perdure_workflows.machine.core import Machine
from perdure_workflows.machine.status import status_of
from tests.support.shop import Order, shop

ODDITIES = [
    *(None, True, False, 0, 1, -1, 2**63, 10**400, 1.5, 1e308, float("nan"), float("inf")),
    *("", "x", "1", "²", "\x00", "\ud800", "a#b", "x#9", "é" * 300, "x" * 5000, "review", "END"),
    *([], {}, [None], [[]], {"": {}}, {"is": []}, {"ref": "x"}, json.loads("[" * 150 + "]" * 150)),
]
COMMANDS = {
    "approve": {"at_ms": 5, "edit": {"cents": 5}, "answer": None, "comment": "ok", "request": None},
    "reject": {"at_ms": 5, "comment": "no"},
    "send": {"message": {"text": "hello"}, "address": None},
    "pause": {},
    "resume": {},
    "cancel": {"undo": True, "reason": "why"},
    "resolve": {"outcome": "done", "key": "k", "attempt": 1, "set": {"cents": 1}},
    "rollback": {"to": 0, "intents": 0, "set": {"cents": 1}, "keep": ["pay"], "repeat": []},
    "migrate": {"version": 2, "fingerprint": "f", "unpin": False},
    "budget": {"budget": {"requests": 3, "cost": 1.5}},
}
SIZES = [1, pytest.param(10, marks=pytest.mark.slow)]


def mangled(rng, value):
    """A copy in which one part, chosen evenly at each depth, is replaced, dropped or added."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.08:
        return rng.choice(ODDITIES)
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (luck := rng.random()) < 0.08:
        del value[key]
    elif luck < 0.12 and isinstance(value, dict):
        value[rng.choice(("extra", "sealed", "ref", "job", "block"))] = rng.choice(ODDITIES)
    else:
        value[key] = mangled(rng, value[key])
    return value


def payload(rng, value):
    data = bytearray(json.dumps(value).encode())
    if rng.random() < 0.1:
        data[rng.randrange(len(data))] = rng.randrange(256)
    encoding = b"json/plain" if rng.random() < 0.95 else rng.choice((b"binary/null", b"", b"\xff"))
    return Payload(metadata={"encoding": encoding}, data=bytes(data))


async def waiting_run(harness, *, paid=False):
    run = await harness.start(shop("shop", []), Order(bulk="x" * 3000))
    await run.wait()
    if paid:
        await run.approve()
        await run.wait()
    return run


def survives_json(run):
    Run.model_validate(wire.decode(wire.encode(run.to_json()).payload))


@pytest.mark.parametrize("size", SIZES)
async def test_a_mangled_command_gets_a_verdict_and_a_refused_one_changes_nothing(size):
    assert COMMANDS.keys() == SIGNALS.keys()
    async with Harness() as harness:
        before = (await (await waiting_run(harness))._reader().view()).run
    rng, outcomes, bookkeeping = random.Random(1), set(), {"verdicts", "segment"}
    for _ in range(800 * size):
        name, body = rng.choice(list(COMMANDS.items()))
        body = mangled(rng, {"id": "c", "by": "ann", **body})
        payloads = [payload(rng, body)] * rng.choice((1,) * 20 + (0, 2))
        machine = Machine("run", before.clone())
        outputs = machine.handle(wire.signaled(name if rng.random() < 0.97 else "other", payloads))
        [verdict] = machine.run.verdicts.values()
        outcomes.add(verdict.outcome)
        survives_json(machine.run)
        for job in (output.job for output in outputs if hasattr(output, "eager")):
            Job.model_validate(wire.decode(wire.encode(job.to_json()).payload))
        if verdict.outcome == "refused":
            assert verdict.reason
            assert machine.run.model_dump(exclude=bookkeeping) == before.model_dump(
                exclude=bookkeeping
            )
    assert outcomes == {"accepted", "refused", "pending"}


@pytest.mark.parametrize("size", SIZES)
def test_a_mangled_start_or_answer_is_an_event_like_any_other(size):
    rng = random.Random(2)
    opening = {"format": 1, "versions": {"": 1}, "pinned": True, "budget": {"cost": 1}}
    report = {"format": 1, "answer": {"is": "Stalled", "reason": "why"}, "usage": {"cost": 1}}
    outcomes = Counter()
    for _ in range(1000 * size):
        machine, given = Machine("run"), [{"cents": 1}, opening]
        which = rng.randrange(2)
        given[which] = mangled(rng, given[which])
        try:
            machine.handle(wire.started([payload(rng, value) for value in given]))
            machine.handle(wire.job_ended(1, payload(rng, mangled(rng, report))))
        except Unavailable as error:
            assert "Upgrade Perdure" in str(error)
            outcomes["left to a newer release"] += 1
        else:
            survives_json(machine.run)
            outcomes[status_of(machine.run)[0]] += 1
    # A start that cannot be read fails the run. A result is a stall, or else counts as a crash.
    assert outcomes.keys() == {"failed", "blocked", "working", "left to a newer release"}
    assert outcomes["left to a newer release"] < outcomes.total() / 10 < outcomes["working"]


@pytest.mark.parametrize("size", SIZES)
async def test_a_damaged_checkpoint_is_refused(size):
    rng = random.Random(3)
    async with Harness() as harness:
        document = await (await waiting_run(harness, paid=True)).export()
    decrypt = Keyring.parse(Keyring.generate()).decrypt
    assert checkpoint_file.read(document, decrypt).id == document["id"]
    for _ in range(500 * size):
        if json.dumps(damaged := mangled(rng, document)) != json.dumps(document):
            with pytest.raises(PerdureError):
                checkpoint_file.read(damaged, decrypt)


@pytest.mark.parametrize("size", SIZES)
async def test_a_checkpoint_edited_and_summed_again_is_refused_or_makes_a_readable_run(size):
    rng, imported = random.Random(4), 0
    async with Harness() as harness:
        document = await (await waiting_run(harness, paid=True)).export()
        for number in range(300 * size):
            # Each is of another run, or it would be refused as a second import.
            edited = document | {"run": document["run"] | {"uid": str(number)}}
            part = rng.choice(("run", "run", "run", "ledger", "values", "state", "step"))
            edited[part] = mangled(rng, edited[part])
            edited["checksum"] = file_envelope._checksum(edited)
            try:
                run = await harness.import_checkpoint(edited, id=f"copy{number}")
            except PerdureError:
                continue
            imported += 1
            await run.resume()
            await run.send({"text": "hello"})
            await harness.advance()
            await run.status()
    assert 30 * size < imported < 270 * size
