"""Checks what a run holds besides its states: messages, decisions, tool calls and outcomes.

No converter sees these, and their types can change while the graph does not.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from perdure_protocol.decisions import Decision
from perdure_protocol.errors import InvalidValue
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import Manifest, join, parent
from perdure_protocol.patches import overlay
from perdure_protocol.position import Frame, Location, all_visits
from perdure_protocol.records import Json
from perdure_protocol.supersteps import PLAN, Plan, plan_of
from perdure_protocol.values import Handle
from perdure_strategies.agents import defaults
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Chain, Unmovable
from perdure_strategies.migration.lines import Load
from perdure_strategies.migration.meaning import LOST, Harm, Shift, shifts
from perdure_strategies.migration.schemas import Part, has_valid_fields, is_valid, takes_message

Queued = tuple[Json, str | None]
"""A message, and the name of its class if its sender gave one."""


@contextmanager
def _mended_by(mend: str) -> Iterator[None]:
    try:
        yield
    except InvalidValue as fault:
        raise Unmovable(f"{fault}. {mend}") from None


@dataclass
class Held:
    """Each check raises Unmovable, or adds to the chain's warnings."""

    old: Manifest
    chain: Chain
    load: Load

    def check(self, before: Frame, after: Frame) -> None:
        """`after` is `before`, migrated."""
        olds = list(all_visits(before))
        by_id = {name: loc for loc in olds for name in _ids(loc)}
        for loc in all_visits(after):
            for old in {id(by_id[n]): by_id[n] for n in _ids(loc) if n in by_id}.values():
                self._pending(old, loc)
            self._given_answer(loc.frame, olds)
        for loc in olds:
            for node, state in self._to_run(loc):
                self._call(node, state, in_doubt=loc.visit.doubt is not None)
        if self.chain.program.supersteps:
            for graph, value in self._states(before):
                self._inputs(graph, value)

    def check_states(self, root: Frame) -> None:
        """For a run whose graph stays the same, though an enum or a union may have changed."""
        for graph, value in self._states(root):
            model, schema = self.chain.program.models[graph], self.old.graphs[graph].state
            with _mended_by(f"Convert it in {self.chain.where(graph, state=True)}"):
                with _unfit("its state"):
                    found = shifts(value, schema, model, model.schema)
                self.chain.judge(found)

    def _states(self, root: Frame) -> Iterator[tuple[str, Json]]:
        for loc in all_visits(root):
            if loc.frame.state is not None:
                yield loc.frame.graph, self.load(loc.frame.state)
            if block := loc.visit.block:
                graph = loc.frame.graph if block.kind == "fan_out" else loc.visit.node
                waiting = map(block.state, range(block.started, block.count))
                finished = (result.state for result in block.results.values())
                for state in filter(None, [*waiting, *finished]):
                    yield graph, self.load(state)

    # Decisions

    def _pending(self, old: Location, new: Location) -> None:
        """Checks the edits, answers and `--set`s that no worker has applied yet."""
        request, resolution = new.visit.request, new.visit.resolution
        where = self.chain.where(parent(new.visit.node))
        if resolution is not None:
            with _mended_by(f"Declare a converter in {where}, so that it must be given again"):
                self._changes(old, new, resolution.set, f"the --set that waits at '{old.path}'")
        subject = self.old.nodes[old.visit.node].subject
        for decision in (ballot.decision for ballot in request.ballots) if request else ():
            edit = {f"{subject}.{k}" if subject else k: v for k, v in (decision.edit or {}).items()}
            with _mended_by(f"List that approval under ask_again= in {where}"):
                self._changes(old, new, edit, f"an edit that waits at '{old.path}'")
                self._answer(old.visit.node, decision, f"an answer that waits at '{old.path}'")

    def _changes(self, old: Location, new: Location, changes: dict[str, Json], what: str) -> None:
        schema = self.old.graphs[self.old.owner(parent(old.visit.node))].state
        try:
            value = overlay(self.load(old.state), changes)
        except InvalidValue:
            return
        touched = {field: value[field] for name in changes if (field := name.partition(".")[0])}
        if not changes or not has_valid_fields(touched, schema):
            return  # It was never valid, so any worker would refuse it.
        model, state = self.chain.program.model_at(new.visit.node), self.load(new.state)
        with _unfit(what):
            found = shifts(value, schema, model, model.schema, raw=True)
        self.chain.judge([s for s in found if s.field.split(".")[0] in touched], f"in {what}, ")
        try:
            model.amend(state, overlay(state, changes))
        except InvalidValue:
            self.chain.warnings[f"{what} will be refused as not valid"] = None

    def _given_answer(self, frame: Frame, olds: list[Location]) -> None:
        """Checks the answer that the frame's nodes get in `ctx.decision`."""
        decisions = (loc.frame.decision for loc in olds)
        new = frame.decision
        if new and (old := next((d for d in decisions if d and d.request == new.request), None)):
            try:
                self._answer(old.node, new, f"the answer that was given at '{old.node}'")
            except InvalidValue as fault:
                if not self.chain.asks_again(new.node):
                    raise Unmovable(
                        f"{fault}. Keep its type, or let go of it by listing '{new.node}' under "
                        f"ask_again= in {self.chain.where(parent(new.node))}"
                    ) from None
                frame.decision = None

    def _answer(self, asked_at: str, decision: Decision, what: str) -> None:
        program, old = self.chain.program, self.old.nodes.get(asked_at)
        model = program.answers.get(decision.node)
        if model and old and decision.answer is not None and is_valid(decision.answer, old.accepts):
            with _unfit(what):
                new = program.manifest.nodes[decision.node].accepts
                found = shifts(decision.answer, old.accepts, model, new, raw=True)
            self.chain.judge(found, f"in {what}, ")

    # Tool calls

    def _to_run(self, loc: Location) -> Iterator[tuple[str, Handle]]:
        """The nodes at or in this visit that have yet to run, each with its state."""
        visit, block = loc.visit, loc.visit.block
        decision = visit.request and visit.request.decision
        if block is None:
            states = [] if decision and not decision.approved else [(visit.node, loc.state)]
        else:
            waiting = range(block.started, block.count) if block.kind == "map" else ()
            states = [(block.first(i), state) for i in waiting if (state := block.state(i))]
        for node, state in states:
            yield node.removesuffix(".approval"), state

    def _call(self, old: str, state: Handle, *, in_doubt: bool) -> None:
        program, new = self.chain.program, self.chain.rename(old, {}) or ""
        if new not in program.nodes or program.nodes[new].arguments is None:
            return
        try:
            found = _in_arguments(self.old, old, program, new, self.load(state))
        except InvalidValue as error:
            then = "waits for `perdure resolve`" if in_doubt else "its model is told so"
            self.chain.warnings[f"an open call of '{old}' will not run, and {then}: {error}"] = None
            return
        mend = "Keep the old type until such calls have ended, or rename the tool"
        if _is_adapted(program, new):
            mend += " and map its old node to None"
        else:  # An approver is asked again about arguments that a tool has dropped.
            found = [each.only_if_certain() if each.how == LOST else each for each in found]
        with _mended_by(mend):
            self.chain.judge(found, f"in an open call of '{old}', ")

    def _inputs(self, graph: str, state: Json) -> None:
        """Checks what a superstep's tasks were sent, by the types that their nodes declare."""
        plan = plan_of(state) if self.old.in_supersteps(graph) else Plan()
        chosen = (to for task in plan.tasks if task.writes for to in task.writes.goto)
        for task in (*plan.tasks, *plan.carried, *chosen):
            old, nodes = join(graph, task.node), self.chain.program.manifest.nodes
            new = nodes.get(self.chain.rename(old, {}) or "")
            if task.sent and not task.writes and new and old in self.old.nodes:
                was, now = self.old.nodes[old].arguments, new.arguments
                if was and now and is_valid(task.input, was) and not is_valid(task.input, now):
                    raise Unmovable(
                        f"'{old}' was sent an input that no longer fits its type. Keep the old "
                        "type until such tasks have ended"
                    )

    # Messages

    def check_message(self, message: Json, sent_as: str | None, ahead: Collection[str]) -> None:
        """`ahead` are the old nodes that the run may yet come to. No other would have read it."""
        program = self.chain.program
        specs = ((name, self.old.nodes[name]) for name in self.old.nodes if name in ahead)
        takers = (n for n, s in specs if s.kind == "receive" and takes_message(s.accepts, message))
        if (old := next(takers, None)) is None:
            return
        own, problem = self.chain.rename(old, {}), "no node takes it now"
        for name in sorted(program.receivers, key=lambda name: name != own):
            accepts = program.manifest.nodes[name].accepts
            try:
                model = program.receivers[name].model_of(program.take(name, message, sent_as))
            except InvalidValue as error:
                if program.receivers[name].has_fields_for(message):
                    # Only a validator rejects it, as that of its old class may have done too.
                    self.chain.warnings[f"a message that waits is {error}"] = None
                    return
                problem = f"it is {error}" if name == own else problem
                continue
            schema, now = self.old.nodes[old].accepts, model.cls.__name__
            found = shifts(message, _as_class(schema, sent_as), model, accepts, raw=True)
            if sent_as not in (None, now) and {sent_as, now} <= {*Part(schema).names}:
                found = [Shift("", f"is a {sent_as}, and would be a {now}")]
            with _mended_by(_KEEP_MESSAGE):
                self.chain.judge(found, f"in a message that waits for '{old}', ")
            return
        raise Unmovable(f"a message waits for '{old}', and {problem}. {_KEEP_MESSAGE}")


_KEEP_MESSAGE = "Keep its old class until it is read, as in receive(Old | New)"


def _as_class(schema: Json, name: str | None) -> Json:
    """The schema of one class of a union, if it has one of that name."""
    top = Part(schema)
    own = (choice for choice, its in zip(top.choices, top.names, strict=True) if its == name)
    return next((choice | {"$defs": top.definitions} for choice in own), schema)


def _ids(loc: Location) -> list[str]:
    """What identifies a visit's request and resolution, through a migration."""
    visit = loc.visit
    found = [visit.request and visit.request.id, visit.resolution and visit.resolution.command]
    return [name for name in found if isinstance(name, str)]


@contextmanager
def _unfit(what: str) -> Iterator[None]:
    try:
        yield
    except InvalidValue as error:
        raise InvalidValue(f"{what} no longer fits: {error}") from None


def _in_arguments(
    old: Manifest | None, name: str, program: Program, new: str, call: Any
) -> list[Shift]:
    """How a call's arguments would change. Raises InvalidValue if they no longer fit its tool."""
    model, given = program.nodes[new].arguments, call["arguments"]
    assert model is not None
    filled = defaults.Filled.model_validate(call["filled"]) if "filled" in call else None
    given = defaults.for_tool(model, given, filled)
    if not call.get("settled"):
        model.validate(given)
    schema = old.nodes[name].arguments if old and name in old.nodes else None
    found = shifts(given, schema, model, program.manifest.nodes[new].arguments, raw=True)
    # A model may have written "5" for a number, which the old type would have read as 5 too.
    exact = schema is not None and is_valid(given, schema)
    judged = found if exact else [shift.only_if_certain() for shift in found]
    if not _is_adapted(program, new):
        return judged
    lost = [*(s.field for s in found if s.how == LOST), *defaults.lost(model, given, filled)]
    gained = defaults.gained(model, call["arguments"], given) if filled or lost else []
    return [
        *(shift for shift in judged if shift.how != LOST),
        *(Shift(field, LOST) for field in lost),
        *(Shift(field, _GAINED, Harm.POSSIBLE) for field in gained),
    ]


_GAINED = "is not in the call, and would get its default"


def _is_adapted(program: Program, node: str) -> bool:
    return getattr(program.model_at(node).cls, "is_adapted", False)


def effect_state(chain: Chain, then: Manifest | None, effect: LedgerEntry, value: Json) -> Json:
    """A state that was saved with an effect, as today's code is to get it. Raises Unmovable.

    `then` is the graph that wrote it, if the run's past still has that.
    """
    program, old = chain.program, re.sub(r"\[\d+\]", "", effect.path)
    node, graph = program.nodes[effect.node], parent(effect.node)
    then = then if then and then.versions == effect.versions else None
    known = then if then and old in then.nodes else None
    unchanged = effect.versions == program.manifest.versions
    if then is not None:
        unchanged = program.matches(then) and not program.retypes(then)
    if unchanged:
        with _mended_by(f"Convert it in {chain.where(graph, state=True)}"), _unfit("its state"):
            program.models[graph].load(value)
    else:
        schema = known and known.graphs[known.owner(parent(old))].state
        if graph in program.supersteps:
            return _of_a_task(chain, graph, value, schema)
        value = chain.convert(graph, value, {}, schema=schema).new
    if node.arguments is not None:
        with _mended_by("Give the tool its old types again"):
            with _unfit("its call"):
                found = _in_arguments(known, old, program, effect.node, value)
            # An undo cannot miss a dropped argument, but would get the default of a renamed one.
            if not any(each.how == _GAINED for each in found):
                found = [each for each in found if each.how != LOST]
            chain.judge(found, "in its call, ")
    return value


def _of_a_task(chain: Chain, graph: str, value: Json, schema: Json) -> Json:
    """In supersteps, only the effect's own task is kept of the plan."""
    plan = plan_of(value)
    unapplied = next((task for task in plan.tasks if task.writes), None)
    own = Plan(graph=plan.graph, context=plan.context, last=plan.last or unapplied)
    own.branch = plan.branch or unapplied is not None
    value = chain.convert(graph, {**value, PLAN: own.to_json()}, {}, schema=schema).new
    if (task := plan_of(value).last) and task.outdated and (task.sent or own.branch):
        raise Unmovable(
            f"what '{task.node}' was sent or returned holds a changed field, and cannot be "
            "converted. Keep that field as it is, or map the effect to itself without undo="
        )
    return value
