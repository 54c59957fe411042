import uuid

import pytest
from temporalio import workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from perdure_protocol.errors import Unavailable
from perdure_store import Keyring
from perdure_workflows.temporal.connection import connect_temporal, with_keys
from perdure_workflows.temporal.encryption import data_converter

OLD, NEW = Keyring.generate("old"), Keyring.generate("new")


@workflow.defn(sandboxed=False)
class Complain:
    @workflow.run
    async def run(self, text: str) -> None:
        raise ApplicationError(text, text)


@pytest.mark.parametrize("own_client", [False, True])
async def test_history_shows_no_input_memo_or_failure_text(temporal, own_client):
    if own_client:
        client = with_keys(await Client.connect(temporal.address), Keyring.parse(OLD))
    else:
        client = await connect_temporal(address=temporal.address, keys=Keyring.parse(OLD))
    name = uuid.uuid4().hex
    async with Worker(client, task_queue=name, workflows=[Complain]):
        run = await client.start_workflow(
            Complain.run, "canary", id=name, task_queue=name, memo={"note": "canary"}
        )
        with pytest.raises(WorkflowFailureError) as raised:
            await run.result()

    assert raised.value.cause.message == "canary"
    assert await (await run.describe()).memo() == {"note": "canary"}
    events = (await run.fetch_history()).events
    assert b"canary" not in b"".join(event.SerializeToString() for event in events)


async def test_plain_payloads_and_those_of_an_older_key_are_still_read():
    plain = await data_converter(None).encode([{"a": 1}])
    older = await data_converter(Keyring.parse(OLD)).encode([None])
    rotated = data_converter(Keyring.parse(f"{NEW},{OLD}"))
    assert plain[0].data == b'{"a":1}'
    assert await rotated.decode([*plain, *older]) == [{"a": 1}, None]


async def test_a_reader_with_no_keys_is_told_to_set_them():
    encrypted = await data_converter(Keyring.parse(OLD)).encode(["secret"])
    with pytest.raises(Unavailable, match="Set PERDURE_KEYS"):
        await data_converter(None).decode(encrypted)
