import uuid
from pathlib import Path

from pydantic import BaseModel

from perdure import Strategy
from tests.support.waiting import eventually

APPS = Path(__file__).parent / "apps"
REFUND = APPS / "refund.py"


class Order(BaseModel):
    amount: int = 0
    receipt: str | None = None
    notes: list[str] = []


def named(state=Order, **options):
    """A strategy with a task queue of its own."""
    return Strategy(f"s{uuid.uuid4().hex[:8]}", state, **options)


def note(strategy, name, **options):
    """Adds a node that leaves its name in the state."""
    strategy.node(name=name, **options)(lambda state: state.notes.append(name))
    return name


async def arrives(bank, name, count=1):
    await eventually(lambda: len(bank.calls(name)) >= count, timeout=60)


async def logged(run, summary):
    async def found():
        return any(entry.summary == summary for entry in await run.log())

    await eventually(found, timeout=60)


async def closed(run):
    async def final():
        status = await run.status()
        return status.closed and status

    return await eventually(final, timeout=60)
