import base64
import random
from datetime import UTC, datetime

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from perdure import RunNotFound, Unavailable
from perdure_worker.journal import describe
from tests.support.waiting import eventually


def noise(size, seed=0):
    """Text that is the same for one seed, and has nothing in common with that of another."""
    return base64.b64encode(random.Random(seed).randbytes(size)).decode()[:size]


async def until(run, status, reason="", timeout=90):
    async def reached():
        now = await run.status()
        return now if now.status == status and reason in (now.reason or "") else None

    return await eventually(reached, timeout=timeout)


async def chain(client, run_id):
    """The executions of a run that has only ever continued as new, oldest first."""
    found = [(await describe(client.temporal, run_id)).workflow_execution_info.execution.run_id]
    while True:
        handle = client.temporal.get_workflow_handle(run_id, run_id=found[0])
        first = await anext(handle.fetch_history_events(page_size=1))
        earlier = first.workflow_execution_started_event_attributes.continued_execution_run_id
        if not earlier:
            return found
        found.insert(0, earlier)


async def is_gone(client, run_id, execution=""):
    try:
        await describe(client.temporal, run_id, execution)
    except RunNotFound:
        return True
    return False


async def expire(client, run_id, executions):
    """Does to some executions what Temporal's retention would."""
    for execution in executions:
        request = DeleteWorkflowExecutionRequest(
            namespace=client.temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=run_id, run_id=execution),
        )
        await client.temporal.workflow_service.delete_workflow_execution(request)
    for execution in executions:
        await eventually(lambda each=execution: is_gone(client, run_id, each), timeout=120)


class DictStore:
    """A `perdure.Store` as a user would write one from the protocol, with a switch."""

    def __init__(self):
        self.values, self.claims, self.touched, self.kept, self.feeds = {}, {}, {}, {}, {}
        self.down = False

    def _reach(self, owner=None):
        if self.down:
            raise Unavailable("The test's store is switched off.")
        if owner is not None:
            self.touched[owner] = datetime.now(UTC)

    async def claim(self, owner, addresses):
        self._reach(owner)
        self.claims.setdefault(owner, set()).update(set(addresses) & self.values.keys())
        return set(addresses) - self.values.keys()

    async def put(self, owner, values):
        self._reach(owner)
        self.values |= values
        self.claims.setdefault(owner, set()).update(values)

    async def get(self, addresses):
        self._reach()
        return {address: self.values[address] for address in addresses if address in self.values}

    async def owners(self):
        self._reach()
        return dict(self.touched)

    async def release(self, owner, unless_after=None):
        self._reach()
        if unless_after and self.touched.get(owner, unless_after) > unless_after:
            return False
        for address in self.claims.pop(owner, set()).difference(*self.claims.values()):
            self.values.pop(address, None)
        self.touched.pop(owner, None)
        self.feeds.pop(owner, None)
        return True

    async def put_record(self, key, data, expires=None):
        self._reach()
        self.kept[key] = data, expires

    def _unexpired(self):
        now = datetime.now(UTC)
        return {key: kept for key, kept in self.kept.items() if not kept[1] or kept[1] > now}

    async def records(self, prefix):
        self._reach()
        found = sorted(self._unexpired().items())
        return {key: data for key, (data, _) in found if key.startswith(prefix)}

    async def delete_records(self, keys):
        self._reach()
        self.kept = {key: kept for key, kept in self._unexpired().items() if key not in keys}

    async def append(self, owner, entries):
        self._reach(owner)
        self.feeds.setdefault(owner, []).extend(entries)

    async def feed(self, owner, after=0, limit=1000):
        self._reach()
        return self.feeds.get(owner, [])[after : after + limit]
