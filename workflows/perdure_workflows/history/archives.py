"""Folds a segment that the store has archived."""

from weakref import WeakValueDictionary

from perdure_protocol import formats
from perdure_protocol.events import Archive
from perdure_protocol.position import ChildResult
from perdure_protocol.records import Json
from perdure_workflows.history.fold import Fold

_results: WeakValueDictionary[str, ChildResult] = WeakValueDictionary()
"""The results of children that some fold holds, by the name of their state."""


def fold_archive(run_id: str, stored: Json) -> Fold:
    """It uses up `stored`."""
    what = f"The archive of run {run_id}"
    formats.check_format(formats.format_of(stored), what)
    match stored:
        case {"events": [{"opening": {"run": {"root": dict(root)}}}, *_]}:
            _share_results(root)
    return Fold(run_id, formats.read(Archive, stored, what).events, silent=True)


def _share_results(frame: Json) -> None:
    """Each segment of a map opens with the results of all earlier items. Building each of them
    once keeps the time and memory of a read from growing with items times segments."""
    for block in filter(None, (visit.get("block") for visit in frame.get("stack", ()))):
        results = block.get("results", {})
        for index, result in results.items():
            if len(result) == 1 and (ref := result.get("state", {}).get("ref")):
                if (known := _results.get(ref)) is None:
                    known = _results[ref] = ChildResult.model_validate(result)
                results[index] = known
        for child in block.get("frames", {}).values():
            _share_results(child)
