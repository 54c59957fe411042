"""The people of a simulated run. They are honest and careless: they act on what they last saw."""

from itertools import count

from perdure import InvalidValue
from perdure_protocol.jobs import RollbackOrder
from perdure_protocol.position import active_visits, all_visits
from perdure_workflows.history.rollback_plan import plan_rollback
from perdure_workflows.machine.approvals import open_requests
from tests.simulation.graphs import MESSAGES


class People:
    def __init__(self, rng, world, shape):
        self.rng, self.world, self.shape, self.numbers = rng, world, shape, count()
        self.sent = {}
        """Each command's name and body, by its id."""
        self.seen = {}
        """The terms of each request that was decided on."""

    def write(self, name, **body):
        body["id"] = f"c{next(self.numbers)}"
        self.sent[body["id"]] = name, body
        return name, body

    def decide(self, view, *, kindly=False):
        if not (asked := open_requests(view.run)):
            return None
        request, rng = self.rng.choice(asked)[1], self.rng
        self.seen[request.id] = request
        fit = [name for name in request.terms.approvers or "abc" if name not in request.votes]
        by = rng.choice(fit if kindly else "abc")
        body = {"request": request.id, "by": by}
        if rng.random() < 0.8:
            body["at_ms"] = view.at_ms
        if rng.random() < (0.05 if kindly else 0.2):
            return self.write("reject", **body)
        if request.terms.editable and rng.random() < 0.3:
            body["edit"] = {"amount": rng.choice((10, 20, 30, "many"))}
        return self.write("approve", **body)

    def send(self, view=None):
        """With a view, they mostly send what the run waits for. Otherwise, anything."""
        rng, token = self.rng, f"note{next(self.numbers)}"
        visits = active_visits(view.run.root) if view and rng.random() < 0.7 else ()
        wanted = [kind for loc in visits for kind in self.shape.takes(loc.visit.node)]
        kind = rng.choice(wanted or list(MESSAGES))
        if rng.random() < 0.1:
            return self.write("send", message=token)
        typed = {"type": kind} if rng.random() < 0.5 else {}
        message = dict.fromkeys(MESSAGES[kind].model_fields, token)
        return self.write("send", message=message, **typed)

    async def resolve(self, view):
        """They ask the world what happened, and sign for an effect whose answer was lost."""
        for undo in view.run.undos[:1]:
            if undo.blocked:
                act = self.world.find(undo.effect.key)
                if undo.child and not act.execution.open:
                    act.undo_by_hand()
                return self._resolve(undo, act.undone)
        for loc in all_visits(view.run.root):
            if loc.visit.blocked and loc.visit.twin:
                where = (await view.timeline.value(loc.state))["where"]
                return self._resolve(loc.visit, self.world.find(loc.visit.twin).where == where)
            if loc.visit.blocked and loc.visit.doubt:
                if (act := self.world.find(loc.visit.key)) is None:
                    return self._resolve(loc.visit, False)
                if loc.visit.child:
                    return self._resolve(loc.visit, True)
                value = await view.timeline.value(loc.state)
                field = "trail" if "trail" in value else "signed"
                signed = {field: [*value[field], f"{act.part}={act.key}"]}
                return self._resolve(loc.visit, True, set=signed)
        return None

    def _resolve(self, progress, done, **more):
        aim = {"key": progress.key, "attempt": progress.attempts}
        return self.write("resolve", outcome="done" if done else "retry", **aim, **more)

    async def order_rollback(self, view):
        if view.run.root is None:
            return None
        order = RollbackOrder(to=self.rng.randint(0, view.run.step))
        try:
            plan = await plan_rollback(view.timeline, order)
        except InvalidValue:
            return None
        for node in dict.fromkeys(effect.node for effect in plan.undecided):
            self.rng.choice((order.keep, order.keep, order.repeat)).append(node)
        return self.write("rollback", intents=view.run.intents, **order.model_dump())
