"""The outside of a simulated run: it counts what is done to it, and sometimes fails."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from perdure import Fail, NotDone, RetryAfter
from tests.simulation.workers import Tripwire

WORLD = ContextVar("world")


@dataclass
class Act:
    part: str
    where: str
    lap: int
    amount: int
    key: str
    undone: int = 0

    @property
    def purpose(self):
        """What it was for. This comes from the state, so it does not trust the key."""
        return self.part, self.where, self.lap


@dataclass
class LocalCall:
    part: str
    where: str
    lap: int
    returned: bool = field(default=False, compare=False)


class World:
    def __init__(self, rng):
        self.rng, self.fault_rate = rng, 0.0
        self.acts = []
        self.calls = []
        """The key of each call of a node's function."""
        self.local_calls = []
        self.mishaps = {}
        """What befalls the worker in a local node, by the number of that call."""
        self.undo_keys = set()
        self.lost_undos = []
        """The acts whose undo raised, and so may or may not have got through."""
        self.heard = []
        """The node, token and class of each call of a receive node's function."""
        self.asked = set()
        """Each token that a receive node with a key was given, with the key that it waited for."""
        self.deeds = {}
        """By the id of a child, and then by key: whether the effect that it did still stands."""
        self.shifts = []
        """The key and the run of each call of a function that must wait for its turn."""
        self.hopeless = set()
        """The keys that a reconcile will never be able to look up."""
        self.missing, self.mislaid = set(), set()
        """The states that no worker can read for now, and all that have ever been so."""
        self.tripwire = Tripwire(rng)

    def unlucky(self, times=1):
        return self.rng.random() < self.fault_rate * times

    def mislay(self, refs):
        for ref in refs:
            if ref not in self.mislaid and self.unlucky(3):
                self.missing.add(ref)
                self.mislaid.add(ref)

    def hear(self, part, token, kind, ctx):
        self.heard.append((part.name, token, kind))
        self.compute(part, ctx)

    def misfortune(self, *faults):
        if self.rng.random() < self.fault_rate:
            fatal = self.rng.random() < 0.08
            raise Fail("hopeless") if fatal else self.rng.choice((OSError("down"), *faults))

    def compute(self, part, ctx):
        self.calls.append(ctx.key)
        self.misfortune(OSError("down"), RetryAfter(20))

    async def compute_locally(self, part, state, ctx):
        self.local_calls.append(call := LocalCall(part.name, state.where, state.lap))
        if mishap := self.mishaps.pop(len(self.local_calls), None):
            await mishap()
        self.compute(part, ctx)
        call.returned = True

    def act(self, part, state, ctx):
        if self.unlucky(0.7):
            self.tripwire.arm()
        self.calls.append(ctx.key)
        self.misfortune(NotDone("refused"), RetryAfter(20))
        if not (part.kind == "idempotent" and self.find(ctx.key)):
            self.acts.append(Act(part.name, state.where, state.lap, state.amount, ctx.key))
        if self.rng.random() < self.fault_rate:
            raise OSError("the answer was lost")

    def undo(self, part, key, ctx):
        act = self.find(key)
        if self.unlucky(0.7):
            self.tripwire.arm()
        try:
            self.misfortune(NotDone("refused"))
            if not (part.kind == "idempotent" and ctx.key in self.undo_keys):
                self.undo_keys.add(ctx.key)
                act.undone += 1
            if self.unlucky(2):
                raise OSError("the answer was lost")
        except (OSError, Fail):
            self.lost_undos.append(act)
            raise

    def look_up(self, key):
        if key in self.hopeless or self.unlucky(1.5):
            self.hopeless.add(key)
            raise Fail("it cannot be looked up")
        self.misfortune()
        return self.find(key) is not None

    def find(self, key):
        return next((act for act in self.acts if act.key == key), None)
