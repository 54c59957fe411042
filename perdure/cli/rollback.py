"""The commands `rollback`, `fork`, `export` and `import`."""

import shlex
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli import output, status_output
from perdure.cli.base import By, JsonFlag, RunId, command, who
from perdure.cli.command_ids import CommandId, sent_before, taken_before
from perdure.cli.connect import open_client
from perdure.cli.inputs import JSON_METAVAR, read_json_file, read_object
from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue

if TYPE_CHECKING:
    from perdure import RollbackPlan, Status

commands = typer.Typer()

To = Annotated[
    str,
    typer.Option(
        metavar="STEP|NODE", help="A step, a named checkpoint, or just before a node's last visit."
    ),
]
Changes = Annotated[
    str | None, typer.Option("--set", metavar=JSON_METAVAR, help="Fields to change at that point.")
]
Keep = Annotated[
    list[str] | None,
    typer.Option(metavar="NODE", help="An effect that stays done: its outcome is reused."),
]
Repeat = Annotated[
    list[str] | None,
    typer.Option(metavar="NODE", help="An effect that stays done, and is done again."),
]
NewId = Annotated[str, typer.Option("--id", metavar="NEW", help="The new run's id.")]

_FATES = {
    "undo": ("undone", "green", "its undo runs"),
    "keep": ("kept", "cyan", "stays done, and its outcome is reused"),
    "repeat": ("repeated", "yellow", "stays done"),
    "undecided": ("undecided", "bold red", "has no undo: name it in --keep or --repeat"),
}


@command(commands)
async def rollback(
    id: RunId,
    to: To,
    changes: Changes = None,
    keep: Keep = None,
    repeat: Repeat = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would become of each effect.")
    ] = False,
    preview: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="From --dry-run. Refused if the run has changed since."),
    ] = None,
    by: By = None,
    command_id: CommandId = None,
    json: JsonFlag = False,
) -> None:
    """Take a run back to an earlier point, undoing its effects since."""
    if dry_run and preview is not None:
        raise typer.BadParameter("--preview takes the token of an earlier --dry-run.")
    values = None if changes is None else read_object(changes, "--set")
    run, keep, repeat = (await open_client()).run(id), keep or [], repeat or []
    if dry_run:
        _show_preview(
            id, await run.preview_rollback(to, set=values, keep=keep, repeat=repeat), json
        )
        return
    plan = None
    if not await sent_before(run, command_id):
        # With --preview, the verdict says better than this error what has changed.
        with suppress(*([] if preview is None else [InvalidValue])):
            # A real rollback validates --set itself, against the workers' version if any are up.
            plan = await run.preview_rollback(to, keep=keep, repeat=repeat)
    verdict = await run.rollback(
        plan.to if plan else to,
        set=values,
        keep=keep,
        repeat=repeat,
        preview=preview,
        by=who(by),
        command_id=command_id,
    )
    done = f"Run {id} goes back to step {plan.to}." if plan else taken_before(id)
    more = plan.model_dump(exclude={"token"}) if plan else {}
    status_output.report(id, verdict, done, json=json, **more)
    if plan and not json:
        _show_plan(plan)


def _show_preview(id: str, plan: "RollbackPlan", json: bool) -> None:
    if json:
        output.print_json({"id": id, **plan.model_dump()})
        return
    # A token holds for these flags only, and undecided effects call for more.
    use = "This preview is" if plan.undecided else "To do exactly this, use --preview"
    output.say(f"Run {id} would go back to step {plan.to}. Nothing was changed. {use} {plan.token}")
    _show_plan(plan)


def _show_plan(plan: "RollbackPlan") -> None:
    effects = [(effect, group) for group in _FATES for effect in getattr(plan, group)]
    effects += [(effect, "undone") for effect in plan.again if effect.status == "undone"]
    if not effects:
        output.say("No effect lies on the way.")
        return
    doubts, again = {each.effect_key: each for each in plan.in_doubt}, {e.key for e in plan.again}
    rows: list[list[output.Cell]] = []
    for effect, group in sorted(effects, key=lambda pair: -pair[0].step):
        word, style, meaning = _FATES.get(group, ("done again", "yellow", "was already undone"))
        if doubt := doubts.get(effect.key):
            meaning = "is in doubt"
            meaning = f"its undo (key {doubt.key}) {meaning}" if doubt.kind == "undo" else meaning
        if effect.child:
            canceled = group == "undo" and not doubt
            meaning = "it is canceled, and its effects undone" if canceled else meaning
            meaning = f"started run {effect.child}: {meaning}"
        if effect.key in again:
            meaning += ", and it is done again if the run comes to it"
        rows.append([effect.step, effect.node, output.text(word, style), meaning, effect.key])
    output.table(["step", "effect", "to be", "meaning", "key"], rows)
    for each in plan.in_children:
        if each.status == "unknown":
            output.say(f"In run {each.run}, {each.node} is in doubt (key {each.key}).")


@command(commands)
async def fork(
    id: RunId,
    to: To,
    new_id: NewId,
    changes: Changes = None,
    keep: Keep = None,
    repeat: Repeat = None,
    json: JsonFlag = False,
) -> None:
    """Start another run, paused, from a point in a run's past."""
    values = None if changes is None else read_object(changes, "--set")
    run = (await open_client()).run(id)
    other = await run.fork(to, id=new_id, set=values, keep=keep or [], repeat=repeat or [])
    _announce(await other.status(), f"Forked run {id} as {new_id}.", json=json)


@command(commands)
async def export(
    id: RunId,
    recording: Annotated[
        bool, typer.Option("--recording", help="Print all its steps instead, for `replay --file`.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Print a run's checkpoint, which `import` can go on from."""
    run = (await open_client()).run(id)
    output.print_json(await (run.recording() if recording else run.export()), ascii_only=True)


@command(commands, "import")
async def import_checkpoint(
    file: Annotated[str, typer.Argument(metavar="FILE", help="What `export` printed, or -.")],
    new_id: NewId,
    json: JsonFlag = False,
) -> None:
    """Go on from an exported checkpoint, as a paused run."""
    document = read_json_file(file, most=limits.CHECKPOINT_FILE_BYTES)
    run = await (await open_client()).import_checkpoint(document, id=new_id)
    _announce(await run.status(), f"Imported {file} as run {new_id}.", json=json)


def _announce(status: "Status", done: str, *, json: bool) -> None:
    if json:
        output.print_json(status)
        return
    output.say(
        f"{done} It starts paused, since its source may still be running. "
        f"Go on with `perdure resume {shlex.quote(status.id)}`."
    )
