"""Reasoning is in the run's own state, so it outlives a worker and a version, on every API."""

import asyncio

import pytest

from tests.agents.providers import Call, Reply
from tests.agents.scripts import HELP, approvals
from tests.agents.serving import APIS, KEY

APP = '''
    import os
    from perdure import Model, tool
    from tests.agents.scripts import Chat, agent
    from tests.support import bank

    VERSION = int(os.environ["VERSION"])
    MODELS = {models}

    class Desk(Chat):
        api: str

    @tool.effect(name="refund" if VERSION == 1 else "refund_order", approval=True)
    def refund(api: str) -> str:
        """Refunds an order."""
        return bank.call("refund", api=api)

    strategy = agent(
        os.environ["STRATEGY"], refund, state=Desk, version=VERSION, stream=True,
        model=lambda desk: MODELS[desk.api],
    )
    if VERSION == 2:
        renamed = {{"support/tools/refund": "support/tools/refund_order"}}
        strategy.migration(from_version=1, nodes=renamed)
'''


@pytest.mark.slow
async def test_reasoning_survives_a_kill_and_a_migration_before_its_call(
    client, project, bank, serve
):
    refunds = {
        api: Reply(calls=[Call("refund", {"api": api})], thinking="Refund it.") for api in APIS
    }
    providers = {api: serve(api, refunds[api], "Refunded.") for api in APIS}
    # Claude 5.5 binds its thinking to the tools on offer, which a rename changes. See test_apis.
    names = {"anthropic": "claude-sonnet-5"}
    models = {api: each.model(names.get(api)) for api, each in providers.items()}
    project.write("app.py", APP.format(models=models))

    def worker(version):
        # Patient, since nothing here waits for a takeover, and importing the SDKs is slow.
        env = {"VERSION": str(version), "TEST_KEY": KEY}
        return project.worker("app.py", "--heartbeat-timeout", 30, env=env)

    first = await worker(1)
    runs = [await client.start(project.name, {**HELP, "api": api}) for api in APIS]
    await asyncio.gather(*map(approvals, runs))
    first.kill()
    for run in runs:
        await run.approve()
    assert not bank.calls("refund")

    await worker(2)
    for run, (api, provider) in zip(runs, providers.items(), strict=True):
        assert (await run.result())["messages"][-1]["content"] == "Refunded."
        assert (await run.status()).version == 2
        [receipt] = [call["receipt"] for call in bank.calls("refund") if call["api"] == api]
        *_, last = provider.requests
        assert (len(provider.requests), provider.standin.refusals) == (2, [])
        assert (last.results, last.tools) == ([receipt], ["refund_order"])
        assert last.thinking == ([] if api == "chat" else ["Refund it."])
