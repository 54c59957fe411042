from pydantic import BaseModel

from perdure import END, START, Strategy


class Job(BaseModel):
    number: int = 0
    notes: list[str] = []
    text: str = ""


def line(*functions, name="job", effects=(), state=Job, node_options=None, **options):
    """A strategy whose nodes come one after another, and are not retried."""
    strategy = Strategy(name, state, **options)
    for function in functions:
        add = strategy.effect if function.__name__ in effects else strategy.node
        add(retries=0, **(node_options or {}).get(function.__name__, {}))(function)
    strategy.chain(START, *functions, END)
    return strategy


async def started(client, strategy, numbers, **options):
    """Runs that have gone as far as they can, oldest first."""
    runs = []
    for number in numbers:
        id = f"{strategy.name}-{number}"
        runs.append(await client.start(strategy, {"number": number}, id=id, **options))
        await runs[-1].wait()
        if hasattr(client, "advance"):
            await client.advance(0.01)
    return runs


async def ids(client, **wanted):
    return sorted([run.id async for run in client.runs(**wanted)])


def outcomes(report):
    return {run.id: run.outcome for run in report.runs}
