"""The commands `replay` and `prompt`, which run the user's code on what runs have recorded.

What that code prints goes to standard error.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from textwrap import indent
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli import output
from perdure.cli.base import JsonFlag, RunId, Targets, command, fail
from perdure.cli.connect import open_client
from perdure.cli.inputs import read_json_file
from perdure.cli.progress import progress_bar
from perdure.cli.status_output import count, fields, some
from perdure.cli.targets import load_targets
from perdure.client import REPLAY_RUNS
from perdure_protocol import limits

if TYPE_CHECKING:
    from perdure import ReplayedRun, ReplayReport, SentRequest
    from perdure_activities.observer import Observer
    from perdure_protocol.recording import Recording
    from perdure_strategies.graph.program import Program
    from perdure_workflows.replay.options import Options

commands = typer.Typer()

_STYLES = {"same": "green", "differs": "bold red", "unknown": "yellow"}
_VALUE_CHARS = 200


def _names(flag: str, metavar: str, help: str) -> object:
    return typer.Option(flag, metavar=metavar, help=f"{help} Repeatable.")


@command(commands)
async def replay(
    targets: Targets,
    ids: Annotated[list[str] | None, _names("--id", "ID", "This run.")] = None,
    last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=f"The latest runs ({REPLAY_RUNS}).")
    ] = None,
    files: Annotated[
        list[str] | None, _names("--file", "FILE", "From `export --recording`. Needs no server.")
    ] = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Rerun only this node.")] = None,
    at: Annotated[
        int | None, typer.Option(min=0, metavar="STEP", help="With --node: only that visit.")
    ] = None,
    pdb: Annotated[
        bool, typer.Option("--pdb", help="With --node: stop in its last visit, in the debugger.")
    ] = False,
    recorded_nodes: Annotated[
        list[str] | None, _names("--recorded-node", "NAME", "Take what it did from history.")
    ] = None,
    recorded_fields: Annotated[
        list[str] | None, _names("--recorded-field", "NAME", "Take its values from history.")
    ] = None,
    added_nodes: Annotated[
        list[str] | None,
        _names("--added-node", "NAME", "Let the route lead through this new node."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Say where TARGET would have done otherwise than recorded runs did. Exit 1 if it would.

    It calls no model, and runs no effect, tool, undo or hook. Plain nodes do run here.
    """
    from perdure_strategies.graph.compiler import newest_programs
    from perdure_workflows.replay import replaying
    from perdure_workflows.replay.options import Options

    if sum(map(bool, (ids, last, files))) > 1:
        raise typer.BadParameter("give only one of --id, --last and --file.")
    with redirect_stdout(sys.stderr), _debugger(node) if pdb else nullcontext() as debugger:
        programs = newest_programs(load_targets(targets, quiet=True))
        listed = recorded_nodes or (), recorded_fields or (), added_nodes or ()
        options = Options(node, at, *listed, debugger=debugger)
        _announce(programs, options.checked([*programs.values()]))
        if files:
            report = await replaying.replay_recordings([*map(_read, files)], programs, options)
        else:
            connection, most = (
                (await open_client())._connection,
                last or (1 if pdb else REPLAY_RUNS),
            )
            with nullcontext(None) if pdb else progress_bar("Replaying") as progress:
                report = await replaying.replay_runs(
                    connection, programs, ids or (), most, options, progress
                )
    if json:
        output.print_json(report)
    else:
        _show(report)
    if not report.ok:
        raise typer.Exit(1)


@contextmanager
def _debugger(node: str | None) -> Iterator["Observer"]:
    from perdure.cli.debugger import Debugger, Quit

    try:
        yield Debugger(node or "")
    except Quit:
        raise typer.Abort from None


def _announce(programs: "dict[str, Program]", options: "Options") -> None:
    from perdure_protocol.manifest import is_within
    from perdure_protocol.position import node_at

    names = [
        name
        for program in programs.values()
        for name in program.nodes
        if options.runs(program, name) and is_within(name, node_at(options.node or ""))
    ]
    if names:
        output.note(
            f"Plain nodes run here, and may read the world: {some(names)}. "
            "--recorded-node takes one from history instead."
        )


def _read(file: str) -> "Recording":
    from perdure_protocol.recording import FILE
    from perdure_store.keys import Keyring, require_keys

    document = read_json_file(file, most=limits.CHECKPOINT_FILE_BYTES)
    return FILE.read(document, lambda data: require_keys(Keyring.from_env()).decrypt(data))


def _show(report: "ReplayReport") -> None:
    if not report.runs:
        output.say("There is no run to replay.")
        return
    if notable := [run for run in report.runs if run.verdict != "same"]:
        output.table(
            ["run", "verdict", "step", "node", "reason"],
            (
                [e.id, output.text(e.verdict, _STYLES[e.verdict]), e.step, e.node, e.reason]
                for e in notable
            ),
        )
    if len(report.runs) == 1:
        _show_details(report.runs[0])
    counts = Counter[str](run.verdict for run in report.runs)
    verdicts = ", ".join(f"{counts[each]:,} {each}" for each in _STYLES if counts[each])
    output.say(f"{count(len(report.runs), 'run')}: {verdicts}.")


def _show_details(run: "ReplayedRun") -> None:
    if len(run.differences) > 1:
        output.say()
        output.table(
            ["field", "recorded", "now"],
            (
                [e.field, *(output.one_line(output.to_json(v), _VALUE_CHARS) for v in values)]
                for e in run.differences
                for values in [(e.recorded, e.replayed)]
            ),
        )
    if run.traceback:
        output.say(f"\n{run.traceback}")
    if run.state is not None:
        output.say(f"\nThe state that it leaves:\n{output.to_json(run.state, indent=2)}")


@command(commands)
async def prompt(
    id: RunId,
    target: Annotated[
        str | None,
        typer.Argument(metavar="[TARGET]", help="The code, unless it has record_prompts=True."),
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="STEP", help="A step or a node. By default the latest.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Show the request that a model got. Exit 1 if TARGET builds another."""
    from perdure_strategies.graph.compiler import newest_programs
    from perdure_workflows.replay import prompts

    with redirect_stdout(sys.stderr):
        programs = newest_programs(load_targets([target], quiet=True) if target else [])
        view = await (await open_client()).run(id)._reader().view()
        found = await prompts.prompt(view, at, programs)
    if json:
        output.print_json(found)
    else:
        _show_prompt(found)
    if found.matches is False:
        fail(f"This is not what the model got: TARGET differs in its {', '.join(found.differs)}.")


def _show_prompt(found: "SentRequest") -> None:
    origins = {
        True: "Rebuilt from TARGET, and it matches what the model got.",
        False: f"Rebuilt from TARGET, and it differs in its {', '.join(found.differs)}.",
        None: "Rebuilt from TARGET. The run has no digest to check it by.",
    }
    tools = [tool["name"] for tool in found.tools]
    rows = {
        "Step": f"{found.step} at {found.node}",
        "Request": "As it was recorded." if found.source == "recorded" else origins[found.matches],
        "Model": found.model,
        "Settings": output.to_json(found.settings) if found.settings else "",
        "Tools": ", ".join([*tools, *["those of MCP servers"] * found.lacks_mcp_tools]),
        "Output": output.to_json(found.output) if found.output else "",
    }
    fields([row for row in rows.items() if row[1]])
    system: list[Any] = (
        [{"role": "system", "content": found.instructions}] if found.instructions else []
    )
    for message in [*system, *found.messages]:
        content = message.get("content", "")
        calls = (f"{e['name']}({e['arguments']})" for e in message.get("tool_calls", ()))
        text = "\n".join([content if isinstance(content, str) else _parts(content), *calls])
        # Indented, so that no text can pass for the start of another message.
        output.say(f"\n{message['role']}:\n{indent(output.safe(text.strip()), '    ')}")


def _parts(content: "list[dict[str, object]]") -> str:
    return "\n".join(str(part.get("text") or f"({part.get('type')})") for part in content)
