"""Replays a run from a saved file, so that an incident becomes a unit test."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perdure_protocol.errors import InvalidValue
from perdure_protocol.recording import FILE
from perdure_store.keys import Keyring, require_keys
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.compiler import newest_programs
from perdure_workflows.replay.options import Options
from perdure_workflows.replay.replaying import replay_recordings
from perdure_workflows.replay.views import ReplayedRun


async def replay(
    strategy: Graph[Any, Any],
    recording: str | os.PathLike[str] | Mapping[str, Any],
    *,
    node: str | None = None,
    at: int | None = None,
    recorded_nodes: Sequence[str] = (),
    recorded_fields: Sequence[str] = (),
    added_nodes: Sequence[str] = (),
    deps: object = None,
) -> ReplayedRun:
    """Does what `Client.replay` does, with no server.

    `recording` is a file from `perdure export ID --recording`, or what `Run.recording` returns.
    """
    document = dict(recording) if isinstance(recording, Mapping) else _read(Path(recording))
    read = FILE.read(document, lambda data: require_keys(Keyring.from_env()).decrypt(data))
    options = Options(node, at, recorded_nodes, recorded_fields, added_nodes, deps)
    return (await replay_recordings([read], newest_programs([strategy]), options)).runs[0]


def _read(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidValue(
            f"{path} cannot be read as a recording: {error}. Make one with `{FILE.made_by}`."
        ) from None
