"""What a Temporal shop already has: a worker that knows nothing of Perdure.

Run it as `python -m tests.application.apps.plain_worker TASK_QUEUE`.
"""

import asyncio
import os
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ChildWorkflowError
from temporalio.worker import Worker

from tests.support import bank


@activity.defn(name="Charge")
async def charge(cents: int, key: str | None = None) -> dict:
    beating = asyncio.create_task(beat())
    try:
        if cents < 0:
            await asyncio.to_thread(bank.call, "declined")
            raise ApplicationError("no funds", type="CardDeclined", non_retryable=cents == -2)
        return {"receipt": await asyncio.to_thread(bank.call, "charge", key, cents=cents)}
    finally:
        beating.cancel()


async def beat():
    while True:
        activity.heartbeat()
        await asyncio.sleep(0.2)


@activity.defn(name="Refund")
async def refund(receipt: str) -> None:
    await asyncio.to_thread(bank.call, "refund", of=receipt)


@activity.defn(name="Give")
async def give(what: str = "nothing"):
    return {"nothing": None, "bytes": b"\xff", "nan": float("nan"), "huge": "x" * 1_500_000}[what]


@workflow.defn(sandboxed=False)
class Checkout:
    """Calls a strategy as a child workflow."""

    @workflow.run
    async def run(self, strategy: str, state: dict) -> dict:
        id = f"{workflow.info().workflow_id}-run"
        try:
            return await workflow.execute_child_workflow(
                strategy,
                state,
                id=id,
                task_queue=strategy,
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            )
        except ChildWorkflowError as error:
            cause = error.cause
            return {
                "raised": getattr(cause, "type", type(cause).__name__),
                "details": cause.details,
            }


async def main(task_queue):
    assert not any(name.startswith("perdure") for name in sys.modules)
    async with Worker(
        await Client.connect(os.environ["TEMPORAL_ADDRESS"]),
        task_queue=task_queue,
        workflows=[Checkout],
        activities=[charge, refund, give],
        max_heartbeat_throttle_interval=timedelta(seconds=0.2),
    ):
        print("Serving", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
