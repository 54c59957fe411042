"""Migrates an unfinished map, parallel block or fan-out, or a failing subgraph, child by child."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from perdure_protocol import patches
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import END, Manifest, leaf, parent
from perdure_protocol.normal_form import entry
from perdure_protocol.position import Block, ChildResult, Frame, Visit, all_visits
from perdure_protocol.records import Json, digest
from perdure_protocol.supersteps import OUTCOME, PLAN, Plan, Task, Writes, bare, plan_of
from perdure_protocol.values import Handle
from perdure_strategies.agents.calls import Call
from perdure_strategies.agents.writes import Change
from perdure_strategies.migration.chain import Chain, Converted, Unmovable
from perdure_strategies.migration.lines import THIS_STEP, Load, Save, child, refuse_to_drop
from perdure_strategies.state.merging import after_rules, changed_alike, joined


def no_source() -> Handle:
    """A placeholder source for a started subgraph, whose first state is never read again."""
    return Handle(value=[None])


@dataclass
class Blocks:
    old: Manifest
    chain: Chain
    load: Load
    save: Save
    move: Callable[[Frame, str, Converted], Frame]
    """Migrates the line that starts at a frame into a graph, given the enclosing state."""

    def carry(self, visit: Visit, old: Block, node: str, scope: Converted) -> Block:
        if old.kind == "fan_out":
            return self._fan_out(visit, old, parent(node), scope)
        shared = self.chain.program.manifest.graphs[node].state is None
        if shared != (self.old.graphs[visit.node].state is None):
            refuse_to_drop(visit, f"'{node}', which works on another state")
        block = Block(kind=old.kind, count=old.count, firsts=[END], started=old.started)
        block.marks, block.error = old.marks, old.error
        slots = {index: index for index in range(old.started)}
        if old.kind == "parallel":
            slots = self._branches(visit, old, block, node, scope)
        elif old.kind == "map":
            self._items(visit, old, block, node, scope)
        else:
            block.source, block.started, slots = None if shared else no_source(), 1, {0: 0}
        block.failing = {slots[i]: error for i, error in old.failing.items() if i in slots}
        for index, slot in slots.items():
            result = old.results.get(index)
            if result is not None and result.error is not None:
                block.results[slot] = result
                continue
            # A finished child that has nodes to catch up on becomes a frame again.
            moved = self.move(child(visit, old, index, self.old), node, scope)
            if moved.state is not None and self.chain.generated(node):
                moved.state = self._with_writes(moved.state, visit.node, node, scope)
            if moved.state and old.kind == "map" and self.old.in_supersteps(parent(visit.node)):
                moved.state = self._with_pending_writes(moved.state, visit.node, node, scope)
            if moved.stack or result is None:
                block.frames[slot] = moved
            else:
                block.results[slot] = ChildResult(state=moved.state)
        if old.error is None and old.kind == "parallel":
            self._refuse_new_conflict(old, block, node, scope)
        elif old.kind == "map" and self.chain.generated(node):
            self._refuse_entangled_writes(old, block, node, scope)
        return block

    def _fan_out(self, visit: Visit, old: Block, graph: str, base: Converted) -> Block:
        assert old.source is not None
        schema, planner = self.old.graphs[parent(visit.node)].state, self.chain.program.supersteps

        def converted(state: Handle) -> Json:
            return bare(self.chain.convert_branch(graph, self.load(state), base, schema).new)

        block = old.model_copy(update={"firsts": [END] * old.count, "frames": {}, "results": {}})
        for index, frame in old.frames.items():
            block.frames[index] = self.move(frame, graph, base)
        for index, result in old.results.items():
            state = result.state and self.save(converted(result.state), result.state)
            block.results[index] = result.model_copy(update={"state": state})
        items = [None] * old.started  # A branch that has started has a state of its own.
        for index in range(old.started, old.count):
            items.append(item := converted(old.source.item(index)))
            for task in (task for task in plan_of(item).tasks if task.writes is None):
                block.firsts[index] = self._first_of(planner[graph].first(task), graph, old, index)
        block.source = self.save(items, old.source)
        return block

    def _first_of(self, first: str, graph: str, old: Block, index: int) -> str:
        """Where a branch that has yet to start does so, unless a migration has removed its node."""
        if first in self.chain.program.nodes:
            return first
        if self.chain.rename(old.first(index), {}) in (None, END):
            return END
        raise Unmovable(
            f"it has yet to run '{old.first(index)}', and the new graph has no such node. Map it "
            f"with nodes= in {self.chain.where(graph)}"
        )

    def _with_pending_writes(self, call: Handle, old: str, node: str, scope: Converted) -> Handle:
        """In supersteps, a tool's call holds its writes until the other calls have ended."""
        if not (outcome := entry(value := self.load(call), OUTCOME, dict)):
            return call
        task = Task(node=leaf(old), writes=Writes.model_validate(outcome["writes"]))
        own = {PLAN: Plan(graph=parent(old), tasks=[task], branch=True).to_json()}
        schema = self.old.graphs[parent(old)].state
        moved = self.chain.convert_branch(parent(node), own, scope, schema).new
        outcome = outcome | {"writes": moved[PLAN]["tasks"][0]["writes"]}
        return self.save(value | {OUTCOME: outcome}, call)

    def _with_writes(self, state: Handle, old: str, node: str, scope: Converted) -> Handle:
        """Converts what a tool call wrote to its agent's state, which has yet to be merged."""
        if "wrote" not in (value := self.load(state)):
            return state
        call = Call.model_validate(value)
        schema = self.old.graphs[self.old.owner(parent(old))].state
        try:
            seen = call.writes.seen_in(scope.old)
        except InvalidValue as error:
            raise Unmovable(f"{error}. Roll the run back to its model's request") from None
        before, after = (
            self.chain.convert(parent(node), each, scope.seen, schema=schema).new
            for each in (seen, patches.apply(seen, call.writes.patch))
        )
        call.keep(Change.between(before, after, before | after))
        return self.save(call.model_dump(mode="json"), state)

    def _refuse_entangled_writes(self, old: Block, new: Block, node: str, scope: Converted) -> None:
        """A converter that derives a value, such as a count, gets it wrong for each call alone."""
        were, now = self._written(old, scope.old), self._written(new, scope.new)
        if len(now) < 2:
            return
        try:
            base, copies = after_rules(self.chain.program.model_at(node), scope.new, now)
        except InvalidValue:  # A `Merge` has failed, which the join reports.
            return
        before = {*changed_alike(scope.old, were), *_clashes(scope.old, were)}
        if fields := sorted({*changed_alike(base, copies), *_clashes(base, copies)} - before):
            raise Unmovable(
                f"several calls of '{node}' have written to the state, and their values for "
                f"'{fields[0]}' could not be joined once converted. Declare a Merge on that field, "
                "or let the calls finish on their own version"
            )

    def _written(self, calls: Block, state: Json) -> dict[str, Json]:
        """The state as each call that wrote to it has left it."""
        values = self._states(calls).items()
        writers = {index: Call.model_validate(each) for index, each in values if "wrote" in each}
        return {str(i): patches.apply(state, call.writes.patch) for i, call in writers.items()}

    def _states(self, block: Block) -> dict[int, Json]:
        children: dict[int, Frame | ChildResult] = {**block.frames, **block.results}
        return {index: self.load(child.state) for index, child in children.items() if child.state}

    def _refuse_new_conflict(self, old: Block, block: Block, node: str, scope: Converted) -> None:
        """Refuses if converting each branch's state separately has made the branches conflict."""
        model = self.chain.program.models[node]
        conflict = self._conflict(block, scope.new, partial(joined, model))
        if conflict is not None and self._conflict(old, scope.old, patches.merge) is None:
            raise Unmovable(
                f"the branches of '{node}' could not be joined, as their copies of the state would "
                f"come to differ in '{conflict}'. Give that one value for all of them in "
                f"{self.chain.where(self.chain.home(node), state=True)}, or let the block finish "
                "on its own version"
            )

    def _conflict(self, block: Block, around: Json, merge: Callable[..., Json]) -> str | None:
        """The field on which a parallel block's join would conflict now, if any."""
        assert block.source is not None
        copies = {block.first(index): state for index, state in self._states(block).items()}
        try:
            merge(self.load(block.source), {"": around, **copies})
        except patches.Conflict as conflict:
            return conflict.place
        except InvalidValue:  # A `Merge` has failed, which the join reports.
            pass
        return None

    def _items(self, visit: Visit, old: Block, block: Block, node: str, scope: Converted) -> None:
        assert old.source is not None
        values, schema = self.load(old.source), self.old.graphs[visit.node].state
        items = [self.chain.convert(node, item, scope.seen, schema=schema) for item in values]
        block.source = self.save([item.new for item in items], old.source)
        firsts = [
            self._first(old.first(index), node, item)
            for index, item in enumerate(items[old.started :], old.started)
        ]
        if firsts:
            block.firsts = firsts[:1] if len(set(firsts)) == 1 else [END] * old.started + firsts

    def _first(self, old: str, graph: str, item: Converted) -> str:
        """The first node of an item that has not started, as the new graph chooses it.

        A call of a renamed tool still holds the old tool name, so it follows the rename of its
        node.
        """
        if old != END and self.chain.generated(graph):
            name = self.chain.rename(old, item.seen)
            for edge in self.chain.program.manifest.graphs[graph].entry:
                if edge.to == name and edge.conditional:
                    return edge.to
        return self.chain.first(graph, item)

    def _branches(
        self, visit: Visit, old: Block, block: Block, node: str, scope: Converted
    ) -> dict[int, int]:
        """Starts the new branches. Returns the new index of each old branch."""
        if not self.chain.keeps_state(self.old, visit.node, node, scope.seen):
            # Until the join, a branch's work is only in its state copy, which input= may drop.
            raise Unmovable(
                f"it is inside parallel block '{visit.node}', and '{node}' works on another state, "
                "so the work of its branches could not be joined. Keep the block on its state "
                "until its runs have left it"
            )
        assert old.source is not None
        schema = self.old.graphs[visit.node].state
        base = self.chain.convert(node, self.load(old.source), scope.seen, schema=schema)
        block.source = self.save(base.new, old.source)
        block.firsts = [edge.to for edge in self.chain.program.manifest.graphs[node].entry]
        block.count = block.started = len(block.firsts)
        slots: dict[int, int] = {}
        for index, branch in enumerate(old.firsts):
            name = self.chain.rename(branch, scope.seen)
            if name in block.firsts and block.firsts.index(name) not in slots.values():
                slots[index] = block.firsts.index(name)
            elif name is not None:
                raise Unmovable(
                    f"the work of branch '{branch}' would be lost. Map it with nodes= in "
                    f"{self.chain.where(node)}: to a branch of its own, or to None if no other "
                    "node now does that work"
                )
            else:
                for loc in all_visits(old.frames.get(index)):
                    if loc.visit.block is None:
                        refuse_to_drop(loc.visit, "nothing")
        begun = {slot for index, slot in slots.items() if index < old.started}
        for slot, branch in enumerate(block.firsts):
            if slot not in begun:
                stack = [Visit(node=branch, since=THIS_STEP)]
                key_seed = digest(visit.key, branch, self.old.version)
                block.frames[slot] = Frame(
                    graph=node, state=block.source, stack=stack, key_seed=key_seed
                )
        return slots


def _clashes(base: Json, copies: Mapping[str, Json]) -> list[str]:
    try:
        patches.merge(base, copies)
    except patches.Conflict as conflict:
        return [conflict.place]
    return []
