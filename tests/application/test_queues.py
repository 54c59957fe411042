"""Named queues, in the Harness. `test_real_queues.py` has the tests that need a server."""

import pytest
from pydantic import BaseModel

from perdure import (
    END,
    START,
    Concept,
    DefinitionError,
    InvalidValue,
    MCPTools,
    Message,
    Model,
    Plan,
    Queue,
    RunBlocked,
    Strategy,
    Summary,
    tool,
)
from perdure.standin import calls
from perdure.testing import Harness, crash_everywhere, migrate_everywhere
from perdure.testing.worker import LocalWorker
from perdure_protocol.stored_names import NAMED_QUEUE
from perdure_strategies.graph.compiler import compile_strategy, programs_by_name
from perdure_worker.queues import served
from perdure_worker.service import Service
from tests.application.apps.renders import Film, film

SLOW = Queue("slow", per_second=2)


class Apart(Harness):
    """A harness in which a named queue has only the workers that `serve` gives it."""

    def __init__(self, *strategies, **options):
        self.serving, self.routed = {}, []
        super().__init__(*strategies, **options)

    def serve(self, queue, *strategies):
        [programs] = programs_by_name(strategies).values()
        self.serving[queue] = LocalWorker(self._server, programs, self._services)
        self._wake_parked()

    async def _serve(self, activity, crash):
        if activity.job.queue is None:
            await super()._serve(activity, crash)
        elif worker := self.serving.get(queue := activity.job.queue.removeprefix(NAMED_QUEUE)):
            self.routed.append((activity.job.name, queue))
            await worker.serve(activity, crash)
        else:
            activity.dormant = True


@pytest.fixture
async def harness():
    async with Apart() as harness:
        yield harness


@pytest.fixture
def done():
    return []


async def lying(harness, strategy, **options):
    """A run whose render lies in a queue that nobody serves."""
    run = await harness.start(strategy, Film(), **options)
    await harness.advance()
    status = await run.status()
    assert (status.status, status.at) == ("working", ["render"])
    return run


async def ledger(run):
    return [(effect.node, effect.status) for effect in await run.effects()]


async def test_only_the_node_and_its_undo_go_to_the_queue(harness, done):
    harness.serve("gpu", strategy := film("film", done.append, asks=True))
    run = await harness.start(strategy, Film())
    await run.wait()
    await run.cancel(undo=True)
    assert (await run.wait()).status == "canceled"
    assert done == ["cut", "render", "unrender", "uncut"]
    assert harness.routed == [("render", "gpu"), ("render:undo", "gpu")]


@pytest.mark.parametrize("undo", [False, True])
async def test_a_cancel_takes_an_effect_out_of_its_queue(harness, done, undo):
    run = await lying(harness, strategy := film("film", done.append))
    await run.cancel(undo=undo)
    assert (await run.wait()).status == "canceled"
    harness.serve("gpu", strategy)
    await harness.advance()
    assert done == (["cut", "uncut"] if undo else ["cut"])
    assert await ledger(run) == [("cut", "undone" if undo else "done"), ("render", "not_done")]


async def test_a_pause_takes_it_out_until_the_resume(harness, done):
    run = await lying(harness, strategy := film("film", done.append))
    [_, intended] = await run.effects()
    await run.pause()
    assert (await run.wait()).status == "paused"
    harness.serve("gpu", strategy)
    await harness.advance(60)
    assert done == ["cut"]
    await run.resume()
    await run.result()
    assert done == ["cut", "render", "publish"] and (await run.effects())[1].key == intended.key


async def test_a_rollback_does_not_wait_for_the_queue_and_undoes_only_what_happened(harness, done):
    run = await lying(harness, strategy := film("film", done.append))
    await run.rollback(to="cut")
    await harness.advance()
    assert done == ["cut", "uncut", "cut"]
    harness.serve("gpu", strategy)
    await run.result()
    assert done[3:] == ["render", "publish"]


async def test_a_second_cancel_gives_up_an_undo_that_lies_in_a_queue(harness, done):
    harness.serve("gpu", strategy := film("film", done.append, asks=True))
    run = await harness.start(strategy, Film())
    await run.wait()
    harness.serving.clear()
    await run.cancel(undo=True)
    await harness.advance()
    assert (await run.status()).status == "working"
    await run.cancel()
    assert (await run.wait()).status == "canceled"
    assert done == ["cut", "render"] and await ledger(run) == [("cut", "done"), ("render", "done")]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("queue", [None, "tpu"])
async def test_migrate_moves_a_step_out_of_a_queue_that_a_deploy_has_left(
    harness, done, queue, version
):
    run = await lying(harness, film("film", done.append))
    harness.deploy(new := film("film", done.append, queue=queue, version=version))
    harness.serve("tpu", new)
    assert (await harness.check(new)).ok
    assert [each.outcome for each in (await harness.migrate(new)).runs] == ["moved"]
    assert (await run.result()).notes == ["cut 1", f"render {version}", f"publish {version}"]
    assert harness.routed == ([("render", "tpu")] if queue else [])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("old", "new"), [(None, "gpu"), ("gpu", "tpu"), ("gpu", None)])
async def test_after_a_deploy_the_next_step_goes_to_its_new_queue(harness, done, old, new, version):
    run = await harness.start(film("film", done.append, queue=old, asks=True), Film())
    harness.serve("gpu", film("film", done.append, queue=old, asks=True))
    await run.wait()
    harness.deploy(deployed := film("film", done.append, queue=new, asks=True, version=version))
    harness.serving.clear()
    harness.serve(new, deployed)
    harness.routed.clear()
    await run.rollback(to="render")
    assert (await run.wait()).at == ["review"]
    assert done == ["cut", "render", "unrender", "render"]
    assert harness.routed == ([("render:undo", new), ("render", new)] if new else [])


async def test_a_newer_worker_on_the_queue_migrates_the_run_and_the_rest_waits_for_one(
    harness, done
):
    harness.serve("gpu", new := film("film", done.append, version=2))
    run = await harness.start(film("film", done.append), Film())
    status = await run.wait()
    assert (status.status, status.version, status.at) == ("blocked", 2, ["publish"])
    harness.deploy(new)
    await harness.advance()
    assert (await run.result()).notes == ["cut 1", "render 2", "publish 2"]


async def test_an_older_worker_on_the_queue_hands_back_until_it_is_replaced(harness, done):
    harness.serve("gpu", film("film", done.append))
    run = await harness.start(new := film("film", done.append, version=2), Film())
    status = await run.wait()
    assert status.status == "blocked" and "on the queue 'gpu' has version 1" in status.reason
    await harness.advance(3600)
    assert done == ["cut"]
    harness.serve("gpu", new)
    await harness.advance()
    assert (await run.result()).notes == ["cut 2", "render 2", "publish 2"]


async def test_a_pinned_run_keeps_the_queue_of_its_version(harness, done):
    versions = film("film", done.append), film("film", done.append, queue="tpu", version=2)
    harness.deploy(*versions)
    _, named = served(programs_by_name(versions), None)
    for queue in named:
        harness.serve(queue.name, *versions)
    run = await harness.start(versions[0], Film(), pinned=True)
    assert (await run.result()).notes == ["cut 1", "render 1", "publish 1"]
    assert harness.routed == [("render", "gpu")]


async def test_workers_that_disagree_on_a_nodes_queue_block_the_run_and_do_nothing(harness, done):
    harness.serve("gpu", film("film", done.append, queue=None))
    run = await harness.start(strategy := film("film", done.append), Film())
    assert "Its workers disagree" in (await run.wait()).reason and done == ["cut"]
    harness.serve("gpu", strategy)
    await run.resume()
    await run.result()
    assert done == ["cut", "render", "publish"]


async def scenario(harness):
    done = []
    run = await harness.start(film("film", done.append, asks=True), Film())
    if (await run.wait()).status == "waiting":
        await run.cancel(undo=True)
    return (await run.wait()).status, done


@pytest.mark.slow
async def test_no_crash_repeats_an_effect_on_a_queue():
    drill = await crash_everywhere(scenario)
    assert "crash before render" in drill.passed and "crash after render" in drill.in_doubt


async def test_a_deploy_at_any_step_may_move_it_to_another_queue():
    async def finishing(harness):
        run = await harness.start(film("film", done.append), Film())
        return [note.split()[0] for note in (await run.result()).notes]

    done = []
    drill = await migrate_everywhere(
        finishing, to=film("film", done.append, queue="tpu", version=2)
    )
    assert "deploy before render" in drill.passed


# Definitions


def node_on(queue, name="one", **options):
    strategy = Strategy(name, Film)
    strategy.chain(START, strategy.node(name="n", queue=queue, **options)(lambda state: None), END)
    return strategy


@pytest.mark.parametrize(
    ("queue", "options", "said"),
    [
        *((bad, {}, "needs a valid name") for bad in ("", "a b", 7, ["gpu"], Queue("x" * 101))),
        *((Queue("q", per_second=bad), {}, "above zero") for bad in (0, -1, "5", float("nan"))),
        ("gpu", {"local": True}, "cannot have a queue"),
    ],
)
def test_a_bad_queue_is_refused(queue, options, said):
    with pytest.raises(DefinitionError, match=said):
        compile_strategy(node_on(queue, **options))


def test_a_worker_serves_a_shared_queue_at_its_one_rate():
    programs = programs_by_name([node_on(SLOW), node_on("slow", "two")])
    assert served(programs, None) == (["one", "two"], [SLOW])
    assert served(programs, ["slow"]) == ([], [SLOW]) and served(programs, "two") == (["two"], [])
    for wrong in (["slwo"], []):
        with pytest.raises(InvalidValue, match=r"own are: one, two\. Their nodes name: slow"):
            served(programs, wrong)
    with pytest.raises(InvalidValue, match="two rates, 2 and 3"):
        Service([node_on(SLOW), node_on(Queue("slow", per_second=3), "two")], None, {})


def test_a_worker_that_is_held_to_format_1_refuses_a_queue(monkeypatch):
    monkeypatch.setenv("PERDURE_FORMAT", "1")
    with pytest.raises(InvalidValue, match="unset PERDURE_FORMAT"):
        Service([node_on("gpu")], None, {})


# Models and tools


class Chat(BaseModel):
    messages: list[Message] = [Message.user("Hello")]
    plan: Plan = Plan()
    reply: str = ""


def queues_of(build):
    strategy = Strategy("chat", Chat)
    strategy.chain(START, build(strategy), END)
    nodes = compile_strategy(strategy).nodes.items()
    return {name: Queue.of(node.queue) for name, node in nodes if getattr(node, "queue", None)}


BLOCKS = {
    "agent": ({"history": Summary(messages=9)}, ["b/model", "b/summarize"]),
    "planner": ({"goal": "?"}, ["b/plan", "b/work/model", "b/assess"]),
    "llm": ({"prompt": "?", "output": "reply"}, ["b"]),
    "remember": ({"concepts": [Concept("c", str)], "source": "?"}, ["b"]),
}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    "given",
    [
        {"model": Model("m", queue=SLOW, fallback="other")},
        {"model": Model("m", queue="slow", fallback=Model("other", queue=SLOW))},
        {"model": Model("m", fallback=Model("other", queue=SLOW)), "queue": "slow"},
        {"model": lambda state: "m", "queue": SLOW},
    ],
)
def test_every_request_of_a_block_goes_to_its_queue(block, given):
    options, nodes = BLOCKS[block]
    found = queues_of(lambda strategy: getattr(strategy, block)("b", **given, **options))
    assert found == dict.fromkeys(nodes, SLOW)


def test_a_summarys_own_model_has_its_own_queue():
    def agent(summarizer):
        history = Summary(messages=9, model=summarizer)
        return queues_of(lambda s: s.agent("b", model=Model("m", queue=SLOW), history=history))

    assert agent(Model("s", queue="small")) == {"b/model": SLOW, "b/summarize": Queue("small")}
    assert agent("s") == {"b/model": SLOW}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"model": Model("m", fallback=Model("f", queue=SLOW))}, "'f' names .* on no queue"),
        ({"model": Model("m", queue="a", fallback=Model("f", queue=SLOW))}, "'f' names .* on 'a'"),
        ({"model": Model("m", queue=SLOW), "queue": "a"}, "'m' names the queue 'slow'"),
        ({"model": Model("m", queue=SLOW), "queue": Queue("slow", per_second=9)}, "two rates"),
    ],
)
def test_a_model_that_would_pass_its_queue_by_is_refused(given, said):
    with pytest.raises(DefinitionError, match=said):
        queues_of(lambda strategy: strategy.agent("b", **given))


@pytest.mark.parametrize("queue", [None, "other", "slow"])
async def test_a_chosen_model_that_would_pass_its_rate_by_is_not_asked(queue, done):
    def chat(queue):
        strategy, model = Strategy("chat", Chat), lambda state: Model("m", queue=SLOW)
        strategy.chain(START, strategy.agent("b", model=model, output="reply", queue=queue), END)
        return strategy

    async with Harness(model=lambda request: done.append("asked") or "Hi") as harness:
        run = await harness.start(chat(queue), Chat())
        with pytest.raises(RunBlocked, match=r"Give the block queue=Queue\('slow', per_second=2\)"):
            await run.result()
        assert not done
        harness.deploy(chat(SLOW))
        await run.resume()
        assert (await run.result()).reply == "Hi"


async def test_tools_and_their_undos_run_on_their_own_queues(done):
    @tool(queue="gpu")
    def look() -> str:
        """Looks."""
        return "seen"

    pay = tool.effect(lambda: "paid", name="pay", queue=SLOW, undo=lambda: done.append("back"))
    strategy = Strategy("chat", Chat)
    agent = strategy.agent("b", model=Model("m", queue="llm"), tools=[look, pay], output="reply")
    strategy.chain(START, agent, strategy.approval("ok", question="?"), END)

    def script(request):
        return " ".join(request.results) or calls(("look", {}), ("pay", {}))

    async with Apart(model=script) as harness:
        for queue in ("gpu", "slow", "llm"):
            harness.serve(queue, strategy)
        run = await harness.start(strategy, Chat())
        await run.wait()
        assert (await run.state()).reply == "seen paid"
        await run.cancel(undo=True)
        await run.wait()
    assert done == ["back"]
    assert [queue for _, queue in harness.routed] == ["llm", "gpu", "slow", "llm", "slow"]


def test_both_nodes_that_call_an_mcp_server_are_on_its_queue():
    crm = MCPTools("crm", command=["crm"], approval=True, queue=SLOW)
    found = queues_of(lambda strategy: strategy.agent("b", model="m", tools=[crm]))
    assert found == {"b/tools/crm": SLOW, "b/tools/crm.effect": SLOW}


async def test_an_effect_that_lies_in_its_queue_does_not_begin_once_its_block_has_failed(
    harness, done
):
    strategy = Strategy("film", Film)
    pay = strategy.effect(name="pay", queue="slow")(lambda state: done.append("pay"))
    check = strategy.node(name="check", retries=0)(lambda state: 1 / 0)
    strategy.chain(START, both := strategy.parallel("both", pay, check), END)
    strategy.edge(both, END, on="error")
    run = await harness.start(strategy, Film())
    await harness.advance()
    harness.serve("slow", strategy)
    await run.result()
    assert done == [] and [effect.status for effect in await run.effects()] == ["not_done"]
