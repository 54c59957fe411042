"""Waits for Temporal's list to catch up, before an erasure trusts it."""

import asyncio
import time

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.client import Client

from perdure_protocol.errors import Unavailable
from perdure_workflows.runs import sending
from perdure_workflows.temporal.requests import delete_execution
from perdure_workflows.temporal.visibility import executions

_LIST_SECONDS = 60.0


async def wait_for_list(temporal: Client) -> None:
    """Waits until Temporal's list shows a workflow that starts now, and so those before it."""
    name, deadline = f"perdure.erasure.{sending.new_id()}", time.monotonic() + _LIST_SECONDS
    await sending.claim(temporal, name, "")
    while not (shown := await executions(temporal, name)):
        if time.monotonic() > deadline:
            raise Unavailable(
                "The erasure is not finished: Temporal's list of runs is over a minute behind, so "
                "it may lack some. Run this again in a few minutes."
            )
        await asyncio.sleep(0.1)
    await delete_execution(temporal, WorkflowExecution(workflow_id=name, run_id=shown[0]))
