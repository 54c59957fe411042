"""The people of a simulated run. They are honest and careless: they act on what they last saw."""

from itertools import count

from perdure import InvalidValue
from perdure_protocol.jobs import RollbackOrder
from perdure_protocol.position import sites
from perdure_workflows.history.rollback_plan import rewind
from perdure_workflows.machine.approvals import open_requests


class People:
    def __init__(self, rng, world):
        self.rng, self.world, self.numbers = rng, world, count()
        self.sent = {}
        """Each command's name and body, by its id."""
        self.seen = {}
        """The terms of each request that was decided on."""

    def write(self, name, **body):
        body["id"] = f"c{next(self.numbers)}"
        self.sent[body["id"]] = name, body
        return name, body

    def decide(self, look, *, kindly=False):
        if not (asked := open_requests(look.run)):
            return None
        request, rng = self.rng.choice(asked)[1], self.rng
        self.seen[request.id] = request
        by = rng.choice([name for name in "abc" if not (kindly and name in request.votes)])
        body = {"request": request.id, "by": by}
        if rng.random() < 0.8:
            body["at_ms"] = look.at_ms
        if rng.random() < (0.05 if kindly else 0.2):
            return self.write("reject", **body)
        if request.terms.editable and rng.random() < 0.3:
            body["edit"] = {"amount": rng.choice((10, 20, 30, "many"))}
        return self.write("approve", **body)

    def send(self, look):
        text = f"note{next(self.numbers)}"
        return self.write("send", message={"text": text} if self.rng.random() < 0.9 else text)

    async def resolve(self, look):
        """They ask the world what happened, and sign for an effect whose answer was lost."""
        for undo in look.run.undos[:1]:
            if undo.blocked:
                return self._resolve(undo, self.world.find(undo.effect.key).undone)
        for site in sites(look.run.root, held=True):
            if site.visit.blocked and site.visit.twin:
                where = (await look.chronicle.value(site.state))["where"]
                return self._resolve(site.visit, self.world.find(site.visit.twin).where == where)
            if site.visit.blocked and site.visit.doubt:
                if (act := self.world.find(site.visit.key)) is None:
                    return self._resolve(site.visit, False)
                value = await look.chronicle.value(site.state)
                field = "trail" if "trail" in value else "signed"
                signed = {field: [*value[field], f"{act.part}={act.key}"]}
                return self._resolve(site.visit, True, set=signed)
        return None

    def _resolve(self, effort, done, **more):
        aim = {"key": effort.key, "attempt": effort.attempts}
        return self.write("resolve", outcome="done" if done else "retry", **aim, **more)

    async def order_rollback(self, look):
        if look.run.root is None:
            return None
        order = RollbackOrder(to=self.rng.randint(0, look.run.step))
        try:
            plan = await rewind(look.chronicle, order)
        except InvalidValue:
            return None
        for node in dict.fromkeys(effect.node for effect in plan.undecided):
            self.rng.choice((order.keep, order.keep, order.repeat)).append(node)
        return self.write("rollback", intents=look.run.intents, **order.model_dump())
