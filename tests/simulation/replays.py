"""Whatever befell a run, its own code replays it with no difference, and acts on nothing."""

import random
import re

from perdure_workflows.replay.options import Options
from perdure_workflows.replay.recordings import recording_of
from perdure_workflows.replay.replaying import replay_recordings
from tests.simulation.world import WORLD, World

# A node's bad luck does not come again. Version 2 changes keys and asks more of approvers.
TRUE_DIFFERENCES = re.compile(r"Fail: hopeless|waits for another event|approval would not count")


async def check(view, shape):
    if view.run.manifest is None or view.run.takeover:
        return
    recording, program = await recording_of(view), shape.programs[view.run.graph.version - 1]
    versions = {each.version for each in [*recording.manifests.values(), view.run.graph]}
    if shape.ruling and len(versions) > 1:  # Its newcomer is a difference.
        return
    token = WORLD.set(calm := World(random.Random(0)))
    try:
        [found] = (await replay_recordings([recording], {"simulated": program}, Options())).runs
    finally:
        WORLD.reset(token)
    assert not (calm.acts or calm.undo_keys), "a replay acted"
    assert found.verdict != "differs" or TRUE_DIFFERENCES.search(found.reason), found
    assert "cannot be given" not in (found.reason or ""), found
