"""Says what a form may change: the schema of those fields, and the values that they have."""

from perdure.api.backend import Backend
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import parent
from perdure_protocol.patches import pick
from perdure_protocol.position import Location
from perdure_protocol.records import Json, Record
from perdure_protocol.state_schema import without_names
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.runs import listing, log_and_state
from perdure_workflows.runs.reading import RunView
from perdure_workflows.runs.unresolved import unresolved


class Form(Record):
    json_schema: Json
    value: Json = None


async def of_edit(view: RunView, request_id: str) -> Form:
    """Each editable field is a property, even one with a dotted name."""
    for loc, request in open_requests(view.run):
        if request.id != request_id:
            continue
        whole, specs = await _at(view, loc), view.run.graph.nodes
        schema, subject = whole.json_schema, specs[loc.visit.node].subject
        tool = specs.get(loc.visit.node.removesuffix(".approval"))
        if subject and tool and tool.arguments:
            schema = start = without_names(tool.arguments)
        else:
            start = _inside(schema, schema, subject) if subject else schema
        value = pick(whole.value, subject) if subject else whole.value
        names = request.terms.editable
        properties = {name: _inside(schema, start, name) for name in names}
        return Form(
            json_schema={
                "type": "object",
                "properties": properties,
                "$defs": schema.get("$defs", {}),
            },
            value={name: pick(value, name) for name in names},
        )
    raise InvalidValue(f"Request {request_id} is no longer open.")


async def of_resolve(view: RunView, attempt: str) -> Form:
    for waiting in unresolved(view.run):
        if waiting.shown.attempt == attempt and waiting.loc:
            form = await _at(view, waiting.loc)
            if view.run.graph.in_supersteps(waiting.loc.frame.graph):
                form.value = {}  # What is filled in there goes through the reducers.
            return form
    raise InvalidValue("That attempt at an effect no longer waits to be resolved.")


async def of_rollback(view: RunView, step: int) -> Form:
    """A rollback changes the state once that is migrated, which only a worker can do."""
    value, then = await log_and_state.state_at(view, step), await view.timeline.manifest_at(step)
    if then is not None and then.versions != view.run.graph.versions:
        raise InvalidValue(
            f"Step {step} has the state of an older version. To change it as it goes back, use "
            "`perdure rollback --set`."
        )
    return Form(json_schema=without_names(view.run.graph.graphs[""].state), value=value)


async def of_start(backend: Backend, strategy: str) -> Form:
    """Without the strategy's code, it goes by the graph of a recent run."""
    if strategy in backend.programs:
        return Form(json_schema=without_names(backend.programs[strategy].manifest.graphs[""].state))
    client, wanted = backend.client, listing.Filter(strategy)
    query = await wanted.query_for(client.temporal)
    runs, _ = await listing.page(client.temporal, wanted, query, size=20)
    if newest := max(runs, key=lambda run: (run.version or 0, run.started_ms), default=None):
        view = await client.run(newest.id)._reader().view()
        if view.run.manifest is not None:
            return Form(json_schema=without_names(view.run.graph.graphs[""].state))
    raise InvalidValue(
        f"The API has no code of '{strategy}', and no worker has taken a recent run of it. Check "
        "the name, or start the API with that TARGET."
    )


async def _at(view: RunView, loc: Location) -> Form:
    manifest = view.run.graph
    schema = manifest.graphs[manifest.owner(parent(loc.visit.node))].state
    return Form(json_schema=without_names(schema), value=await view.timeline.value(loc.state))


def _inside(root: Json, schema: Json, name: str) -> Json:
    """The schema under a dotted name. It allows anything where there are several to choose from."""
    for part in name.split("."):
        members = [_followed(root, each) for each in _followed(root, schema).get("anyOf", [schema])]
        kinds = [each for each in members if each.get("type") != "null"]
        holder = kinds[0] if len(kinds) == 1 else {}
        others = holder.get("items") or holder.get("additionalProperties")
        schema = holder.get("properties", {}).get(part, others if isinstance(others, dict) else {})
    return schema


def _followed(root: Json, schema: Json) -> Json:
    return root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
