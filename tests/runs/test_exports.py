"""A checkpoint document holds all that a fresh process on an empty server needs."""

import json

import pytest

import perdure
from perdure import END, START
from perdure_workflows.temporal.embedded import EmbeddedServer
from tests.runs.helpers import REFUND, Order, arrives, named
from tests.support.bank import call


@pytest.fixture
async def elsewhere(tmp_path):
    """A client of another server, empty, with a store of its own."""
    try:
        yield await perdure.embedded(tmp_path / "elsewhere")
    finally:
        EmbeddedServer(tmp_path / "elsewhere").stop()


async def test_a_checkpoint_finishes_on_an_empty_server_with_no_step_run_again(
    project, client, elsewhere, bank
):
    worker = await project.worker(REFUND)
    approved, paying = [await client.start(project.name, {"reviewed": True}) for _ in range(2)]
    for run in (approved, paying):
        await run.wait()
    bank.hold("pay")
    await paying.approve()
    await arrives(bank, "pay")
    worker.kill()
    bank.release("pay")
    await approved.approve(by="ana")
    documents = [json.loads(json.dumps(await run.export())) for run in (approved, paying)]

    first, second = [await elsewhere.import_checkpoint(d, id=d["id"]) for d in documents]
    with pytest.raises(perdure.InvalidValue, match=f"already imported here, as run {first.id}"):
        await elsewhere.import_checkpoint(documents[0], id="copy")
    address = elsewhere.temporal.service_client.config.target_host
    await project.worker(REFUND, env={"TEMPORAL_ADDRESS": address, "PERDURE_STORE": ""})
    for run in (first, second):
        assert (await run.wait()).status == "paused"
        await run.resume()

    assert (await first.wait()).at == ["review"]  # The yes did not travel.
    await first.approve()
    await first.result()
    [payment, _] = bank.calls("pay")
    assert payment["reference"] in (await second.wait()).reason  # The doubt did, with its key.
    await second.resolve(done=True)
    await second.result()
    assert (len(bank.calls("lookup")), len(bank.calls("pay"))) == (2, 2)


async def test_an_import_keeps_its_sources_keys_ledger_and_large_state(serve, client, bank):
    strategy = named()
    for name in ("deposit", "rest"):

        def pay(state, ctx, name=name):
            state.notes.append(call(name, key=ctx.key) * 2_000)

        def undo(state, name=name):
            call(f"undo {name}", notes=len(state.notes))

        strategy.effect(name=name, idempotent=True, undo=undo)(pay)
    gates = [strategy.approval(name, question="On?") for name in ("middle", "last")]
    strategy.chain(START, "deposit", gates[0], "rest", gates[1], END)
    await serve(strategy)
    source = await client.start(strategy, Order())
    await source.wait()
    copy = await client.import_checkpoint(await source.export(), id=f"{source.id}-copy")
    await copy.resume()
    for run in (source, copy):
        await run.wait()
        await run.approve()
        await run.wait()
    assert (bank.names(), len(bank.calls("rest"))) == (["deposit", "rest"], 2)
    assert await copy.state() == (await source.state()).model_dump()

    await copy.cancel(undo=True)
    await copy.wait()
    assert [(c["name"], c["notes"]) for c in bank.done()[2:]] == [
        ("undo rest", 2),
        ("undo deposit", 1),
    ]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda d: d | {"state": d["state"] | {"amount": 1_000}}, "altered"),
        (lambda d: {key: value for key, value in d.items() if key != "ledger"}, "altered"),
        (lambda d: d | {"schema_version": 2}, "Upgrade Perdure"),
        (lambda d: d["state"], "not a checkpoint"),
    ],
)
async def test_a_document_that_is_not_as_exported_is_refused(serve, client, spoil, cause):
    strategy = named()
    strategy.chain(START, strategy.approval("review", question="On?"), END)
    await serve(strategy)
    run = await client.start(strategy, Order())
    await run.wait()
    with pytest.raises(perdure.InvalidValue, match=cause):
        await client.import_checkpoint(spoil(await run.export()), id=f"{run.id}-copy")
    with pytest.raises(perdure.RunNotFound):
        await client.run(f"{run.id}-copy").status()
