"""Labels in Temporal's index: with keys, and on a server that lacks their attribute."""

from temporalio.service import RPCStatusCode

import perdure
from perdure_store.keys import Keyring
from perdure_workflows.runs.listing import Filter
from perdure_workflows.temporal import search_attributes, visibility
from perdure_workflows.temporal.search_attributes import OF_LABELS, ensure_search_attributes
from tests.runs.helpers import Order
from tests.support.waiting import eventually
from tests.temporal.support import lists, replays, reviewed
from tests.temporal.test_finding import failing, unindexed

__all__ = ["unindexed"]

EMAIL = "ada@example.com"


async def test_with_keys_no_value_is_in_plain_text_and_a_rotation_loses_no_run(
    unindexed, temporal, name, monkeypatch
):
    old, new, runs = Keyring.generate("old"), Keyring.generate("new"), {}
    strategy = reviewed(name, labels=lambda order: {"derived": EMAIL})
    for keys in (old, f"{new},{old}"):
        monkeypatch.setenv("PERDURE_KEYS", keys)
        client = await perdure.connect(temporal.address, namespace=unindexed.temporal.namespace)
        async with perdure.Worker(client, [strategy], graceful_timeout=0):
            run = await client.start(strategy, Order(), labels={"given": EMAIL})
            runs[run.id] = (await run.wait()).status
    await eventually(lambda: _indexed(client, 2))
    await lists(client, runs, labels={"given": EMAIL, "derived": EMAIL})
    await lists(client, {}, labels={"given": "bo@example.com"})
    raw = [info.SerializeToString() async for info in visibility.search(unindexed.temporal, "")]
    for id in runs:
        history = await unindexed.temporal.get_workflow_handle(id).fetch_history()
        raw += (event.SerializeToString() for event in history.events)
    guess = search_attributes.label_term("given", EMAIL, None)
    wanted = Filter(labels={"given": EMAIL}, keys=Keyring.from_env())
    raw.append((await wanted.query_for(client.temporal)).encode())
    assert not [each for each in raw if EMAIL.encode() in each or guess.encode() in each]


async def test_a_run_from_before_there_were_keys_is_found_with_them(
    unindexed, temporal, name, monkeypatch
):
    async with perdure.Worker(unindexed, [strategy := reviewed(name)], graceful_timeout=0):
        run = await unindexed.start(strategy, Order(), labels={"given": EMAIL})
        await run.wait()
    await eventually(lambda: _indexed(unindexed, 1))
    monkeypatch.setenv("PERDURE_KEYS", Keyring.generate("new"))
    client = await perdure.connect(temporal.address, namespace=unindexed.temporal.namespace)
    await lists(client, {run.id: "waiting"}, labels={"given": EMAIL})
    await lists(client, {}, labels={"given": "bo@example.com"})


async def _indexed(client, runs):
    query = "PerdureLabels IS NOT NULL AND PerdureStatus = 'waiting'"
    return await visibility.count(client.temporal, query) == runs


async def test_a_run_from_before_the_labels_attribute_is_never_missed(
    unindexed, serve, name, monkeypatch
):
    client, strategy = unindexed, reviewed(name)
    assert await ensure_search_attributes(client.temporal)
    monkeypatch.setattr(search_attributes, "_LOOKS_EVERY_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        denied = failing(RPCStatusCode.PERMISSION_DENIED)
        patch.setattr(client.temporal.operator_service, "add_search_attributes", denied)
        await serve(client, strategy, segment_events=5)
        runs = [await client.start(strategy, Order(), labels={"t": "a"}) for _ in range(2)]
        await runs[0].wait()
        await runs[0].approve()
        expected = {run.id: (await run.wait()).status for run in runs}
        await lists(client, expected, labels={"t": "a"})
    await eventually(lambda: search_attributes.has_search_attributes(client.temporal, OF_LABELS))
    await lists(client, expected, labels={"t": "a"})

    async def indexed_by_next_work():
        await runs[1].pause()
        await runs[1].wait()
        await runs[1].resume()
        await runs[1].wait()
        return await visibility.count(client.temporal, "PerdureLabels IS NOT NULL")

    await eventually(indexed_by_next_work)
    await lists(client, expected, labels={"t": "a"})
    for run in runs:  # By a worker that would write other attributes.
        await replays(client, strategy, run)
