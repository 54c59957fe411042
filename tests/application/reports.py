"""The strategies that the tests of schedules and priorities start."""

from pydantic import BaseModel
from temporalio import activity

from perdure import END, START, Context, Fail, Strategy
from perdure_workflows.temporal.requests import describe


class Report(BaseModel):
    dollars: float = 1
    asks: bool = False
    fails: bool = False
    pad: str = ""


class InCents(BaseModel):
    cents: int


def report(name="report", keys=None):
    strategy = Strategy(name, Report)
    review = strategy.approval("review", question="?", show=[])

    @strategy.effect(idempotent=True)
    def send(state: Report, ctx: Context) -> None:
        if state.fails:
            raise Fail("No data.")
        if keys is not None:
            keys.append(ctx.key)

    strategy.edge(START, review, when=lambda state: state.asks)
    strategy.edge(START, send)
    strategy.chain(review, send, END)
    return strategy


def in_cents(name="report", version=3, since=1):
    strategy = Strategy(name, InCents, version=version)

    @strategy.node
    def send(state: InCents) -> None:
        pass

    strategy.chain(START, send, END)
    if since == 1:

        @strategy.migration(from_version=1, nodes={"review": "send"})
        def to_cents(old: dict) -> dict:
            return {"cents": round(old["dollars"] * 100)}

    if version == 3:
        strategy.migration(from_version=2)
    return strategy


class Count(BaseModel):
    n: int = 0


def counter(name, to=1, seen=None):
    strategy = Strategy(name, Count)

    @strategy.node
    async def add(state: Count) -> None:
        state.n += 1
        if seen is not None:
            info = activity.info()
            seen.append(
                (info.workflow_run_id, info.priority.priority_key, info.priority.fairness_key)
            )

    strategy.edge(START, add)
    strategy.edge(add, add, when=lambda state: state.n < to)
    strategy.edge(add, END)
    return strategy


async def priority_of(client, run_id):
    found = (await describe(client.temporal, run_id)).workflow_execution_info.priority
    return found.priority_key, found.fairness_key


async def statuses(client, **wanted):
    """Oldest first."""
    return dict(sorted([(run.id, run.status) async for run in client.runs(**wanted)]))
