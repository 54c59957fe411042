"""The simulation's child strategy, and what is promised of children.

A child's life is judged by the runs that the server has, and by the deeds that the world counted.
"""

from dataclasses import dataclass
from functools import cache

from pydantic import BaseModel

from perdure import END, START, NotDone, Strategy, Usage
from perdure_protocol.events import Started
from perdure_protocol.run import Parent
from perdure_strategies.graph.compiler import compile_strategy
from tests.simulation.world import WORLD

TOKENS = 10


class Chore(BaseModel):
    part: str
    where: str = ""
    lap: int = 0
    amount: int = 1
    awaited: bool = True
    undoable: bool = True
    sleeps: int = 0
    nests: bool = False
    deed: str = ""


@cache
def chore():
    strategy = Strategy("chore", Chore)

    @strategy.node(retries=1)
    async def think(state, ctx):
        WORLD.get().misfortune()
        ctx.spend(Usage(input_tokens=TOKENS))

    async def do(state, ctx):
        world = WORLD.get()
        world.misfortune(NotDone("refused"))
        world.deeds.setdefault(ctx.run_id, {}).setdefault(ctx.key, True)
        state.deed = ctx.key
        if world.unlucky(0.5):
            raise OSError("the answer was lost")

    async def undo(state, ctx):
        WORLD.get().misfortune(NotDone("refused"))
        WORLD.get().deeds[ctx.run_id][state.deed] = False

    strategy.effect(name="lend", idempotent=True, undo=undo, retries=1)(do)
    strategy.effect(name="give", idempotent=True, retries=1)(do)
    nest = strategy.child("nest", strategy, input=lambda state: Chore(part="nest", sleeps=20))
    rest = strategy.sleep("rest", lambda state: state.sleeps)
    strategy.edge(START, think)
    strategy.edge(think, "lend", when=lambda state: state.undoable)
    strategy.edge(think, "give")
    strategy.edge("lend", nest, when=lambda state: state.nests)
    strategy.edge("lend", rest, when=lambda state: state.sleeps > 0)
    strategy.edge("lend", END)
    strategy.chain("give", rest, END)
    strategy.edge(nest, END)
    return strategy


@cache
def chore_program():
    return compile_strategy(chore())


@dataclass
class Birth:
    """The start of a child. It can stand in for an `Act`."""

    children: "Children"
    id: str
    parent: Parent
    chore: Chore
    late: bool = False
    """A worker that was taken for dead started it, so only its late result can tell the run."""

    def __post_init__(self):
        self.key, self.part, self.where = self.parent.key, self.chore.part, self.chore.where
        self.amount, self.purpose = self.chore.amount, (self.part, self.where, self.chore.lap)

    def __repr__(self):
        return f"the child of {self.part} at {self.where!r} (key {self.key})"

    @property
    def execution(self):
        return self.children.server.latest[self.id]

    def family(self):
        yield self
        for birth in self.children.born.values():
            if birth.parent.id == self.id:
                yield from birth.family()

    @property
    def deeds(self):
        return [self.children.world.deeds.get(each.id, {}) for each in self.family()]

    @property
    def undone(self):
        return int(not (self.execution.open or any(any(each.values()) for each in self.deeds)))

    def undo_by_hand(self):
        for deeds in self.deeds:
            deeds.update(dict.fromkeys(deeds, False))


class Children:
    def __init__(self, server, world):
        self.server, self.world = server, world
        self.born = {}
        """By the key of the effect that started it."""
        self.meddled = set()
        """The children that a person has rolled back."""
        self.seen = 0
        self.undone = 0

    def newborn(self, *, late=False):
        """The children that were started since the last call."""
        executions, found = list(self.server.executions.values()), []
        for execution in executions[self.seen :]:
            started = execution.arrived[0] if execution.arrived else None
            if isinstance(started, Started) and (parent := started.opening.parent):
                assert parent.key not in self.born, f"two children have the key {parent.key}"
                birth = Birth(self, execution.run_id, parent, Chore(**started.input), late)
                found.append(self.born.setdefault(parent.key, birth))
        self.seen = len(executions)
        return found

    def told_to_cancel(self, birth):
        signals = (
            event.workflow_execution_signaled_event_attributes
            for execution in self.server.executions.values()
            if execution.run_id == birth.id
            for event in execution.history
        )
        return any(each.signal_name == "cancel" for each in signals)

    async def at_close(self, view):
        """A cancel reaches every child, and any other end those that the run still waits for."""
        canceled = view.run.ending.status == "canceled"
        for effect in await view.timeline.ledger(planning=True):
            if (birth := self.born.get(effect.key)) is None or effect.inherited:
                continue
            if birth.late and effect.status == "unknown":
                continue
            awaited = birth.chore.awaited and effect.status in ("done", "unknown")
            goes_on = birth.execution.open and not birth.execution.machine.run.ending
            if goes_on and (canceled or awaited) and birth.id not in self.meddled:
                assert self.told_to_cancel(birth), f"no cancel has reached {birth}"

    async def at_end(self, view, *, forked=False):
        run_id, ledger = view.journal.run_id, await view.timeline.ledger()
        statuses = {effect.key: effect for effect in ledger}
        for birth in self.born.values():
            if birth.parent.id == run_id:
                assert birth.key in statuses, f"the ledger lacks {birth}"
        for effect in ledger:
            if birth := self.born.get(effect.key):
                self._true(effect, birth)
        if not (forked or view.run.parent):
            self._counted_once(view.run, ledger, await view.timeline.log())

    def _true(self, effect, birth):
        said = f"the ledger says {effect.status} of {birth}"
        assert effect.child == birth.id and effect.status not in ("intended", "not_done"), said
        if effect.inherited or any(each.id in self.meddled for each in birth.family()):
            return
        if effect.status == "undone":
            assert birth.undone, f"{said}, which is open or has a deed that stands"
            self.undone += 1
        elif effect.status in ("done", "kept"):
            assert all(all(each.values()) for each in birth.deeds), f"{said}, which was taken back"

    def _counted_once(self, run, ledger, log):
        """A parent spends nothing itself. It need not count a child that it did not see end."""
        used = {
            key: birth.execution.machine.run.usage.input_tokens
            for key in (effect.key for effect in ledger)
            if (birth := self.born.get(key)) and birth.chore.awaited
        }
        completed = {each.effect.key for each in log if each.summary == "its child has completed"}
        least = sum(TOKENS if self.born[k].id in self.meddled else used[k] for k in completed)
        own = run.usage.input_tokens
        assert least <= own <= sum(used.values()), f"a parent counts {own} tokens, of {used}"
