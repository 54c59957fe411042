"""A run's priority and fairness key reach Temporal, and stay with the run."""

import pytest

import perdure
from perdure import InvalidValue
from perdure.testing import Harness
from perdure_store.keys import Keyring
from perdure_workflows.temporal.priority import priority_for
from tests.application.reports import counter, priority_of
from tests.cli.conftest import perdure as cli

__all__ = ["cli"]


async def test_every_step_has_it_after_continue_as_new_a_rollback_and_a_fork(client, name):
    strategy = counter(name, to=8, seen=(seen := []))
    # With one slot no step is dispatched eagerly. Such a step is not told its priority.
    async with perdure.Worker(client, [strategy], segment_events=5, max_concurrent_steps=1):
        run = await client.start(strategy, {}, priority=1, fairness_key="acme")
        await run.result()
        assert len(executions := {execution for execution, *_ in seen}) > 1
        assert (await run.rollback(to="add")).accepted
        await run.result()
        fork = await run.fork(to="add", id=f"{name}-fork")
        await fork.resume()
        await fork.result()
    assert len({execution for execution, *_ in seen} - executions) == 2
    assert [tuple(rest) for _, *rest in seen] == [(1, "acme")] * 10


async def test_the_command_passes_both_on(cli, temporal, client, name, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    await cli("start", name, "--id", name, "--priority", 5, "--fairness-key", "acme")
    assert await priority_of(client, name) == (5, "acme")
    assert "from 1, which goes first" in await cli.refusal("start", name, "--priority", 0)


def test_with_keys_temporal_gets_a_digest_that_only_they_can_make():
    ours, theirs = (Keyring.parse(Keyring.generate("k")) for _ in range(2))
    given = [("ann@example.com", ours), ("bob@example.com", ours), ("ann@example.com", theirs)]
    sent = [priority_for(None, key, keys).fairness_key for key, keys in given * 2]
    assert sent[:3] == sent[3:] and len(set(sent)) == 3
    assert all(len(each) <= 64 and "example" not in each for each in sent)


@pytest.mark.parametrize(
    "given",
    [
        *({"priority": each} for each in (0, 6, -1, 1.5, True, "1")),
        *({"fairness_key": each} for each in ("", "é" * 33, "a\nb", "\ud800", 7)),
    ],
    ids=ascii,
)
async def test_a_bad_one_is_refused_and_starts_nothing(given):
    async with Harness() as harness:
        with pytest.raises(InvalidValue, match=r"A (priority|fairness key) is"):
            await harness.start(counter("count"), {}, **given)
        assert [run async for run in harness.runs()] == []
