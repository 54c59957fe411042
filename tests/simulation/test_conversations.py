"""Seeded storms over a conversation: interrupts, with crashes, errors, a deploy and racing jobs.

The machine, the executor and the client's fold are real. The model is a script.
"""

import json
import random
from collections import Counter
from typing import Annotated

import pytest
from pydantic import BaseModel, create_model

from perdure import END, START, Context, Merge, Message, NotDone, Strategy, ask_user, tool
from perdure.standin import calls
from perdure.testing.models import ScriptedGateway
from perdure.testing.server import Server
from perdure.testing.worker import LocalWorker
from perdure_activities.attempt import Services, Superseded
from perdure_protocol import wire
from perdure_protocol.events import Opening
from perdure_protocol.formats import FORMAT
from perdure_protocol.jobs import RunEffect
from perdure_protocol.position import all_visits
from perdure_strategies.agents.calls import INTERRUPTED, NO_RESULT
from perdure_strategies.graph.compiler import compile_strategy
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.outputs import Schedule
from perdure_workflows.runs import log_and_state, sending
from perdure_workflows.runs.connection import Connection

STORM_MOVES, CALM_MOVES = 120, 1_000


class Turn(BaseModel):
    text: str


def model(request):
    """Each call has a token of its own. The reply depends on the prompt alone."""
    asked = [message["content"] for message in request.messages if message["role"] == "user"][-1]
    rng = random.Random(name := f"{asked} {len(request.messages)}")
    if request.results and rng.random() < 0.6:
        return "Done."
    tools = rng.choices(request.tools, k=rng.randint(1, 4))
    field = {"ask_user": "question"}
    return calls(*((t, {field.get(t, "token"): f"{name} {i}"}) for i, t in enumerate(tools)))


def desk(version, acts):
    field = {1: "notes", 2: "remarks"}[version]
    fields = {field: (list[str], []), "count": (Annotated[int, Merge.sum], 0)}
    state_class = create_model("Desk", messages=(list[Message], []), **fields)

    @tool(writes=[field, "count"])
    async def note(token: str, state: state_class) -> None:
        getattr(state, field).append(token)
        state.count += 1

    async def act(token: str, ctx: Context) -> None:
        acts.append((token, ctx.key))

    @tool(retries=0)
    async def break_down(token: str) -> None:
        raise NotDone

    tools = [note, tool(note.function, name="jot", writes=[field, "count"]), break_down]
    tools += [ask_user, tool.effect(act, name="email")]
    tools.append(tool.effect(act, name="refund", approval=True, idempotent=True))
    strategy = Strategy("desk", state_class, version=version)

    @strategy.receive(Turn, timeout=10**7)
    async def listen(state, turn):
        state.messages.append(Message.user(turn.text))

    options = {"model": "m", "tools": tools, "concurrency": 2}
    strategy.chain(START, listen, strategy.agent("a", handoffs={"b": ""}, **options), listen)
    strategy.edge(strategy.agent("b", **options), listen)
    strategy.edge("a", listen, on="error")
    strategy.edge("b", listen, on="error")
    strategy.edge(listen, END, on="expired")
    if version == 2:
        strategy.migration(from_version=1)(lambda old: {field: old.pop("notes"), **old})
    return compile_strategy(strategy)


class Storm:
    def __init__(self, seed, programs, gateway, acts):
        self.rng, self.seed, self.acts = random.Random(seed), seed, acts
        self.server = Server(str(seed), 1_800_000_000_000, self.superseded)
        services = Services(models=gateway, segment_events=self.rng.choice((500, 15)))
        self.worker, self.newer = (LocalWorker(self.server, [each], services) for each in programs)
        self.reports, self.sent, self.commands = {}, [], 0

    async def superseded(self, execution):
        raise Superseded

    @property
    def execution(self):
        return self.server.latest["run"]

    @property
    def ready(self):
        return [each for each in self.execution.activities.values() if each not in self.reports]

    async def blow(self):
        await sending.start(self.server.client, "desk", "run", {}, Opening(format=FORMAT))
        troubles = [self.send, self.send, self.crash, self.crash, self.oblige, self.oblige]
        troubles += [self.deploy, self.pause]
        for _ in range(STORM_MOVES):
            if self.rng.random() < 0.12:
                await self.rng.choice(troubles)()
            elif not await self.progress():
                await self.rng.choice((self.send, self.oblige, self.oblige))()
        for _ in range(CALM_MOVES):
            if not (await self.progress() or await self.oblige()):
                view = await Connection(self.server.client, None, None).reader("run").view()
                assert (view.status().status, view.status().at) == ("waiting", ["listen"])
                return await log_and_state.state_at(view, None)
        raise AssertionError("it never comes to rest")

    async def progress(self):
        moves = [self.workflow_task] * bool(self.execution.arrived)
        moves += [self.work] * bool(self.ready) + [self.report] * bool(self.reports)
        backoffs = [due for due in self.execution.timers if due < self.server.now_ms + 10**6]
        if moves:
            await self.rng.choice(moves)()
        elif backoffs:
            self.server.pass_time(min(backoffs))
        return bool(moves or backoffs)

    async def workflow_task(self):
        def watch(event, outputs, run):
            tasks = (each.job.task for each in outputs if isinstance(each, Schedule))
            begins = any(isinstance(task, RunEffect) and not task.doubt for task in tasks)
            interrupted = any(message.interrupts for message in run.inbox)
            assert not (begins and interrupted), "an effect begins before an interrupt is read"

        self.server.work(self.execution, watch)

    async def work(self):
        if report := await self.worker.attempt(activity := self.rng.choice(self.ready)):
            self.reports[activity] = report

    async def report(self):
        activity = self.rng.choice(list(self.reports))
        activity.execution.complete(activity, self.reports.pop(activity))

    async def crash(self):
        if running := [*self.reports, *self.ready]:
            self.reports.pop(activity := self.rng.choice(running), None)
            activity.execution.time_out(activity)

    async def deploy(self):
        self.worker = self.newer

    async def pause(self):
        self.signal("pause")

    async def send(self):
        self.sent.append(text := f"turn {self.seed}.{len(self.sent)}")
        self.signal("send", message={"text": text}, interrupt=self.rng.random() < 0.7)

    async def oblige(self):
        """Gives the run one thing that it waits for. False if it waits only for a message."""
        run, commands = self.execution.machine.run, self.commands
        doubts = [loc.visit for loc in all_visits(run.root) if loc.visit.blocked]
        if run.paused:
            self.signal("resume")
        elif doubts:
            assert doubts[0].doubt, doubts[0].trouble
            outcome = "done" if doubts[0].key in dict(self.acts).values() else "retry"
            self.signal("resolve", outcome=outcome, key=doubts[0].key, attempt=doubts[0].attempts)
        elif asked := open_requests(run):
            request = self.rng.choice(asked)[1]
            answer = request.terms.answer_schema and request.terms.question
            self.signal("approve", request=request.id, answer=answer)
        return self.commands > commands

    def signal(self, name, **body):
        self.commands += 1
        self.execution.signal(name, [wire.encode({"id": str(self.commands), **body}).payload])


def judge(state, sent, acts):
    """The conversation must tell the truth about every call. Returns how many were dropped."""
    messages = [Message.model_validate(message) for message in state["messages"]]
    assert [message.text for message in messages if message.role == "user"] == sent
    ran, dropped = {"note": [], "email": [], "refund": []}, 0
    ran["jot"] = ran["note"]
    for index, message in enumerate(messages):
        results = messages[index + 1 : index + 1 + len(message.tool_calls)]
        if not (results and results[0].role == "tool"):
            continue  # An error edge was taken before any call had ended, so none may have acted.
        assert [each.tool_call_id for each in results] == [c.id for c in message.tool_calls]
        for call, result in zip(message.tool_calls, results, strict=True):
            [token] = json.loads(call.function.arguments).values()
            if INTERRUPTED in result.text:
                dropped += 1
            elif NO_RESULT in result.text:
                continue
            elif call.name in ran:
                assert result.text == "Done."
                ran[call.name].append(token)
            elif call.name == "ask_user":
                assert result.text == token, "a question got another's answer"
    assert state.get("notes", state.get("remarks")) == ran["note"]
    assert state["count"] == len(ran["note"])
    assert sorted(token for token, _ in set(acts)) == sorted(ran["email"] + ran["refund"])
    times = Counter(token for token, _ in acts)
    assert all(times[token] == 1 for token in ran["email"]), "an effect was repeated"
    return dropped


@pytest.mark.parametrize("seeds", [12, pytest.param(500, marks=pytest.mark.slow)])
async def test_a_conversation_tells_the_truth_through_any_storm(seeds):
    acts, gateway, dropped = [], ScriptedGateway(model), 0
    programs = [desk(version, acts) for version in (1, 2)]
    try:
        for seed in range(seeds):
            acts.clear()
            storm = Storm(seed, programs, gateway, acts)
            try:
                dropped += judge(await storm.blow(), storm.sent, acts)
            except Exception as error:
                error.add_note(f"The seed is {seed}.")
                raise
    finally:
        await gateway.aclose()
    assert dropped >= seeds
