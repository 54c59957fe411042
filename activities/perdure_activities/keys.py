"""Works out the key for which a run waits, and that key's waitlist."""

from typing import Any

from perdure_activities.attempt import Attempt
from perdure_activities.error_text import described
from perdure_activities.run_tasks import RunWork
from perdure_activities.user_code import in_thread
from perdure_activities.work import Work
from perdure_protocol import jobs, limits
from perdure_protocol.errors import Fail
from perdure_protocol.position import NodeError
from perdure_protocol.results import Faulted, Keyed, Result
from perdure_protocol.waitlists import key_text
from perdure_strategies.graph import nodes
from perdure_strategies.graph.program import Program

_FULL_SECONDS = 30.0


async def find_key(work: Work[nodes.Receive], task: jobs.FindKey) -> Result:
    assert work.node.key is not None
    key = await _key(work.node.key, work.state())
    return await _keyed(work.attempt, work.program, key, task.known, exclusive=False)


async def find_turn(work: RunWork, task: jobs.FindTurn) -> Result:
    function, value = work.program.graphs[""]._exclusive, await work.states.load(task.state)
    assert function is not None
    try:
        key = await _key(function, work.program.models[""].load(value))
    except (Exception, Fail) as error:
        fault = described(error)
        fault.message = f"{fault.message.rstrip('.')}, in its exclusive="
        return Faulted(error=fault)
    return await _keyed(work.attempt, work.program, key, task.known, exclusive=True)


async def _key(function: nodes.Function, state: Any) -> str:
    return key_text(await in_thread(lambda: function(state)))


async def _keyed(
    attempt: Attempt, program: Program, key: str, known: str | None, *, exclusive: bool
) -> Result:
    waitlist = await attempt.peers.waitlist(program.manifest, key, exclusive=exclusive)
    if waitlist != known and await attempt.peers.is_full(waitlist):
        message = f"{limits.WAITERS_PER_KEY} runs wait for the key {key!r} already."
        error = NodeError(node="", type="KeyIsFull", message=message)
        return Faulted(error=error, retry_seconds=_FULL_SECONDS, counted=False)
    return Keyed(key=key, waitlist=waitlist)
