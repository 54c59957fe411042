"""The commands `memory list`, `memory forget`, `erase`, `gc` and `keygen`."""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli import output, status_output
from perdure.cli.base import JsonFlag, command, fail
from perdure.cli.connect import open_client

if TYPE_CHECKING:
    from perdure import Client

commands = typer.Typer()
memory = typer.Typer(help="List and forget what runs have remembered.")
commands.add_typer(memory, name="memory")

Subject = Annotated[str | None, typer.Option(metavar="WHO", help="Only facts about this person.")]
ConceptName = Annotated[str | None, typer.Option(metavar="NAME", help="Only facts of this kind.")]

_VALUE_CHARS = 200
_UNITS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}


@command(memory, "list")
async def list_facts(
    subject: Subject = None, concept: ConceptName = None, json: JsonFlag = False
) -> None:
    """List facts, oldest first."""
    facts = await (await open_client()).facts(subject=subject, concept=concept)
    if json:
        return output.print_json(facts)
    if not facts:
        return output.note("Memory holds no such fact.")
    rows = (
        [
            fact.id,
            fact.subject,
            f"strategy {fact.strategy}" if fact.strategy else fact.scope,
            fact.concept,
            output.one_line(output.to_json(fact.value), _VALUE_CHARS),
            status_output.relative(fact.expires_at) if fact.expires_at else None,
        ]
        for fact in facts
    )
    return output.table(["id", "subject", "scope", "concept", "fact", "expires"], rows)


@memory.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, json: JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        listing = memory.registered_commands[0].callback
        assert listing is not None
        listing(json=json)


@command(memory)
async def forget(
    id: Annotated[str | None, typer.Argument(metavar="[FACT]", help="One fact's id.")] = None,
    subject: Subject = None,
    concept: ConceptName = None,
    json: JsonFlag = False,
) -> None:
    """Forget the facts that match all that is given."""
    if id is None and subject is None and concept is None:
        raise typer.BadParameter("Give a fact's id, --subject or --concept.")
    count = await (await open_client()).forget(subject=subject, concept=concept, id=id)
    if id is not None and not count:
        fail(f"Memory holds no such fact {id}. See `perdure memory list`.")
    if json:
        output.print_json({"forgotten": count})
    else:
        output.say(f"Forgot {status_output.count(count, 'fact')}.")


@command(commands)
async def erase(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The run's id.")] = None,
    subject: Annotated[
        str | None, typer.Option(metavar="WHO", help="Every run and fact about this person.")
    ] = None,
    strategy: Annotated[str | None, typer.Option(metavar="NAME", help="Goes with --key.")] = None,
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="The events of this key that no run has taken."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Do not ask, and end open runs where they stand.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Remove a run, a key's events, or all about a person, for good.

    No effect is undone. For that, first use `perdure cancel --undo`.
    """
    if [id, subject, key].count(None) != 2 or (strategy is None) != (key is None):
        raise typer.BadParameter("Give either a run's id, or --subject, or --strategy and --key.")
    what = f"run {id}" if subject is None else f"every run, fact and event about {subject}"
    what = what if key is None else f"the events of '{strategy}' for the key {key!r}"
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Erase {output.one_line(what)} for good?", abort=True, err=True)
    client = await open_client()
    if strategy is not None and key is not None:
        return await _erase_events(client, strategy, key, json=json)
    if client._connection.blobs is None:
        output.note("PERDURE_STORE is not set, so nothing is erased from any store.")
    if subject is None:
        erased = await client.erase(id or "", end=yes)
    else:
        erased = await client.erase_subject(subject, end=yes)
    if json:
        return output.print_json(erased)
    for run_id in erased.runs:
        output.say(f"{'Ended and erased' if run_id in erased.ended else 'Erased'} run {run_id}.")
    if subject is not None:
        runs, facts = (
            status_output.count(len(erased.runs), "run"),
            status_output.count(erased.facts, "fact"),
        )
        output.say(f"Erased {runs} and {facts} about {subject}.")
    if erased.events:
        output.say(f"Erased {status_output.count(erased.events, 'event')} that no run had taken.")
    return None


async def _erase_events(client: "Client", strategy: str, key: str, *, json: bool) -> None:
    from perdure_workflows.runs.erasing import Erasure

    count = await client.erase_events(strategy, key=key)
    if json:
        output.print_json(Erasure(runs=[], ended=[], facts=0, events=count))
    else:
        output.say(f"Erased {status_output.count(count, 'event')} for the key {key!r}.")


@command(commands)
async def gc(
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Also erase runs that closed this long ago, such as 7d."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Vouch that no other Temporal uses this store.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Clear the store of what no run needs any more.

    It takes what belonged to runs that Temporal no longer has, once they have written nothing for
    an hour, and expired facts. It moves memory to the newest key. An open run keeps everything.
    """
    age = None if older_than is None else _seconds(older_than)
    done = await (await open_client()).gc(older_than=age, dry_run=dry_run, adopt=adopt)
    if json:
        return output.print_json({**done.model_dump(), "dry_run": dry_run})
    for run_id in done.expired:
        output.say(f"{'Would erase' if dry_run else 'Erased'} run {run_id}.")
    for run_id in sorted(set(done.released) - set(done.expired)):
        output.say(f"{'Would clear' if dry_run else 'Cleared'} what run {run_id} left behind.")
    if done.resealed:
        records = status_output.count(done.resealed, "record")
        output.say(f"{'Would move' if dry_run else 'Moved'} {records} to the newest key.")
    if not (done.expired or done.released or done.resealed):
        output.say("No run has left anything to clear.")
    return None


def _seconds(age: str) -> float:
    if not (parts := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", age)):
        raise typer.BadParameter("--older-than takes a number and s, m, h or d, such as 7d.")
    return float(parts[1]) * _UNITS[parts[2]]


@command(commands)
def keygen(
    id: Annotated[
        str | None, typer.Option("--id", metavar="NAME", help="By default it holds today's date.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Print a new encryption key, as an entry of PERDURE_KEYS."""
    from perdure_store.keys import Keyring

    entry = Keyring.generate(id)
    if json:
        output.print_json({"id": entry.partition(":")[0], "entry": entry})
    else:
        output.say(entry)
    if sys.stdout.isatty():
        output.note("Put it in PERDURE_KEYS, and keep a copy: what it encrypts is lost without it.")
