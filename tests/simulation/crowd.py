"""A storm of several runs that share few keys, for the promises that concern more than one run."""

import random
from functools import cache

from pydantic import BaseModel

from perdure import END, START, InvalidValue, NotDone, Strategy
from perdure.testing.server import Server
from perdure.testing.worker import LocalWorker
from perdure_activities.attempt import Services
from perdure_protocol.jobs import RollbackOrder
from perdure_protocol.position import active_visits
from perdure_protocol.run import Rollback
from perdure_strategies.graph.compiler import compile_strategy
from perdure_workflows.history.rollback_plan import plan_rollback
from perdure_workflows.machine.status import status_of
from perdure_workflows.runs import export, starting
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.fork_and_import import fork, import_checkpoint
from perdure_workflows.runs.rollback import Point, start_reopened
from perdure_workflows.waitlists import registration
from tests.simulation.backstage import Backstage
from tests.simulation.children import Chore, chore
from tests.simulation.events import FOR_LONG
from tests.simulation.graphs import Alert, Note
from tests.simulation.schedule import superseded
from tests.simulation.turns import Turns
from tests.simulation.world import WORLD, World

CROWD = 2_000_000
"""The first seed of a crowd."""
KEYS, RUNS, CALM_MOVES = ("a", "b"), 5, 8000
TAKES = {"note": ("Note",), "either": ("Note", "Alert")}
TROUBLES = {
    "start": 8,
    "publish": 8,
    "publish_again": 2,
    "echo": 6,
    "tarry": 2,
    "cancel": 2,
    "terminate": 1,
    "pause": 0.5,
    "resume": 2,
    "roll_back": 3,
    "fork": 0.7,
    "emigrate": 0.7,
    "deploy": 1,
}


class Order(BaseModel):
    customer: str
    key: str
    chore: Chore | None = None


@cache
def program(version, *, exclusive):
    """Version 2 renames the child's node."""
    order = Strategy("order", Order, version=version, exclusive=_customer if exclusive else None)

    async def work(state, ctx):
        WORLD.get().shifts += [(state.customer, ctx.run_id)] * exclusive
        WORLD.get().misfortune(NotDone("refused"))

    async def hear(state, event, ctx):
        WORLD.get().asked.add((*dict(event).values(), state.key))
        await work(state, ctx)

    ship = "ship" if version == 1 else "send"
    order.effect(name="pay", idempotent=True, undo=work)(work)
    order.receive(Note, name="note", key=lambda state: state.key)(hear)
    child = order.child(ship, chore(), input=lambda state: state.chore)
    both = order.parallel("both", "note", child)
    order.receive(Note | Alert, name="either", key=lambda s: s.key, timeout=60)(hear)
    aside = lambda state: Chore(part="aside", awaited=False, sleeps=90)  # noqa: E731
    notify = order.child("notify", chore(), input=aside, wait=False)
    order.node(name="close")(work)
    order.edge(START, "pay")
    order.edge("pay", notify, when=lambda state: state.chore is not None)
    order.edge("pay", "either")
    order.chain(notify, both, "either", "close", END)
    order.edge("either", "close", on="expired")
    if version == 2:
        order.migration(from_version=1, nodes={"both/ship": "both/send"})
    return compile_strategy(order)


def _customer(state):
    return state.customer


class Crowd:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.world, self.story = World(rng), []
        server = self.server = Server(str(seed), 1_800_000_000_000, superseded)
        self.connection = Connection(server.client, None, None, lambda: server.now_ms)
        services = Services(segment_events=rng.choice((500, 500, 10, 25)))
        self.backstage = Backstage(rng, server, self.connection, self.world, services, self.story)
        self.events, self.children = self.backstage.events, self.backstage.children
        since = rng.choice((1, 1, 1, 2, None, None))
        """The version from which runs take turns."""
        self.programs = [program(v, exclusive=since is not None and v >= since) for v in (1, 2)]
        self.workers = [LocalWorker(server, [each], services) for each in self.programs]
        self.backstage.fleets["order"] = self.workers[:1]
        self.turns = Turns(server, self.world)
        self.ids, self.forks, self.rollbacks = [], set(), 4

    async def run(self):
        rng, backstage = self.rng, self.backstage
        WORLD.set(self.world)
        manifests = [each.manifest for each in self.programs]
        await registration.register(self.server.client, manifests, salt="salt")
        troubles = {
            name: w for name, w in TROUBLES.items() if name == "start" or rng.random() < 0.7
        }
        self.world.fault_rate = rng.choice((0, 0.1, 0.2))
        for _ in range(rng.randint(1, 3)):
            await self.start()
        for _ in range(rng.choice((60, 150, 300))):
            if rng.random() < 0.15 or not await self.progress():
                await getattr(self, rng.choices(list(troubles), troubles.values())[0])()
        await self.calm()
        await backstage.at_end("order")
        for id in self.ids:
            await self.children.at_end(await backstage.view(id), forked=id in self.forks)

    async def progress(self):
        if moves := self.backstage.moves():
            await self.rng.choice(moves)()
            self.turns.check()
        return bool(moves)

    async def calm(self):
        backstage, fleet = self.backstage, self.backstage.fleets["order"]
        self.world.fault_rate = backstage.mishap_rate = 0
        self.serve(fleet[-1])
        for _ in range(CALM_MOVES):
            if backstage.echoes and self.rng.random() < 0.02:
                await backstage.echo()
            if await self.progress() or backstage.resume_children() or backstage.pass_time():
                continue
            if not self.open():
                return
            await self.help()
        raise AssertionError(f"promise 6: it never ends: {self.statuses()}")

    def open(self):
        return [each for id in self.ids if (each := self.server.latest[id]).open]

    def statuses(self):
        return {each.run_id: status_of(each.machine.run) for each in self.open()}

    async def help(self):
        """Everything is at rest. Some run must be waiting for a person or for an event."""
        statuses, needs = self.statuses(), []
        held = [id for id, (status, _) in statuses.items() if status in ("paused", "blocked")]
        for id, (status, reason) in statuses.items():
            assert status != "working", f"promise 6: {id} is stuck in silence"
            view = await self.backstage.view(id)
            if id in held:
                needs.append((id, None))
            elif "for its turn" not in reason:
                for loc in active_visits(view.run.root):
                    if kinds := TAKES.get(loc.visit.node.rpartition("/")[2]):
                        key = (await view.timeline.value(loc.state))["key"]
                        await self.events.none_withheld("order", key, kinds, excused=held)
                        needs.append((id, key))
        assert needs, f"a run waits for a turn that nobody has: {statuses}"
        id, key = self.rng.choice(needs)
        if key is not None:
            await self.events.publish(self.programs[0], "Note", key)
        else:
            self.backstage.unblock(self.server.latest[id])

    def serve(self, *fleet):
        self.backstage.fleets["order"] = fleet
        for execution in self.open():
            for activity in execution.activities.values():
                activity.dormant = False

    # Troubles

    async def start(self):
        if len(self.ids) >= RUNS:
            return
        rng, id = self.rng, f"run{len(self.ids)}"
        life = {"undoable": rng.random() < 0.8, "nests": rng.random() < 0.2}
        first = Chore(part="ship", sleeps=rng.choice((0, 40)), **life)
        order = Order(customer=rng.choice((*KEYS, "a")), key=rng.choice((*KEYS, "a")))
        order.chore = first if rng.random() < 0.5 else None
        served = self.backstage.fleets["order"][-1].programs[0]
        given = starting.checked_input("order" if rng.random() < 0.25 else served, order)
        self.ids.append(id)
        self.story.append(f"{id} starts, for {order.customer} and the key {order.key}")
        await starting.start(
            self.connection, id, given, await starting.opening_for(self.connection, given)
        )
        if given.program and served.manifest.exclusive:
            self.turns.lined_up(order.customer, id)

    async def publish(self):
        kind, keep = self.rng.choice(TAKES["either"]), self.rng.choice((10, 100, FOR_LONG))
        await self.events.publish(self.programs[0], kind, self.rng.choice(KEYS), keep=keep)

    async def publish_again(self):
        await self.events.publish_again(self.programs[0])

    async def echo(self):
        await self.backstage.echo()

    async def tarry(self):
        self.server.pass_time(self.server.now_ms + self.rng.choice((1, 20, 70)) * 1000)

    def anyone(self):
        return self.server.latest[self.rng.choice(self.ids)]

    async def cancel(self):
        self.backstage.command(self.anyone(), "cancel", undo=self.rng.random() < 0.6)

    async def terminate(self):
        self.backstage.terminate(self.rng.choice(self.backstage.runs()))

    async def pause(self):
        self.backstage.command(execution := self.anyone(), "pause")
        self.turns.lets_others_pass(execution.run_id)

    async def resume(self):
        self.backstage.command(self.anyone(), "resume")
        self.backstage.resume_children()

    async def deploy(self):
        self.serve(*self.workers[self.rng.choice((0, 1)) :])

    async def _order(self, view, *, undoing):
        """A way back, with a ruling on each effect that needs one. None if there is none."""
        if view.run.root is None or not self.rollbacks:
            return None
        order = RollbackOrder(to=self.rng.randint(0, view.run.step))
        try:
            plan = await plan_rollback(view.timeline, order, undoing=undoing)
        except InvalidValue:
            return None
        self.rollbacks -= 1
        for node in dict.fromkeys(effect.node for effect in plan.undecided):
            self.rng.choice((order.keep, order.keep, order.repeat)).append(node)
        for node in dict.fromkeys(effect.node for effect in plan.undo):
            order.keep += [node] * (node not in order.repeat and self.rng.random() < 0.3)
        return order

    async def roll_back(self):
        view = await self.backstage.view((execution := self.anyone()).run_id)
        if not (order := await self._order(view, undoing=True)):
            return
        if execution.open:
            body = {"intents": view.run.intents, **order.model_dump()}
            self.backstage.command(execution, "rollback", **body)
        elif view.run.closed:
            self.story.append(f"{execution.run_id} is reopened: {order}")
            rollback = Rollback(command=f"again{self.rollbacks}", order=order, reopens=True)
            await start_reopened(self.server.client, view, rollback)

    async def fork(self):
        view = await self.backstage.view(self.anyone().run_id)
        if order := await self._order(view, undoing=False):
            id, point = f"fork{len(self.ids)}", Point(order.to, None, order.keep, order.repeat)
            try:
                await fork(self.connection, view, point, id)
            except InvalidValue:
                return
            self.story.append(f"{id} is forked from {view.journal.run_id}: {order}")
            self.ids.append(id)
            self.forks.add(id)

    async def emigrate(self):
        """The copy takes its source's place, and answers for its children."""
        execution = self.anyone()
        id = f"{execution.run_id}-copy"
        ripe = execution.machine.run.root and not (execution.arrived or "copy" in execution.run_id)
        if execution.open and ripe:
            document = await export.export(await self.backstage.view(execution.run_id), None, None)
            self.backstage.terminate(execution)
            await import_checkpoint(self.connection, document, id)
            self.story.append(f"{execution.run_id} is imported as {id}")
            self.ids[self.ids.index(execution.run_id)] = id
            self.forks |= {id} if execution.run_id in self.forks else set()
