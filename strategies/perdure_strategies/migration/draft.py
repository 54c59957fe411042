"""Drafts a migration for `perdure diff`. What it cannot know is left to block runs.

Old names may come from a file, so each goes into the source as a quoted string.
"""

import json
import re
from collections.abc import Iterator

from perdure_protocol.manifest import END, Manifest, is_within, parent
from perdure_strategies.migration.chain import Chain
from perdure_strategies.migration.field_diff import ITEMS, VALUES, FieldChange
from perdure_strategies.migration.graph_diff import Changes, counterparts


def draft(old: Manifest, chain: Chain, changes: Changes) -> str:
    """Source code for each strategy that needs a migration and declares none. It may be empty."""
    writer = _Writer(old, chain, changes)
    graphs = (graph for graph, steps in chain.steps.items() if not steps)
    return "\n\n\n".join(filter(None, map(writer.migration, graphs)))


class _Writer:
    def __init__(self, old: Manifest, chain: Chain, changes: Changes) -> None:
        self.old, self.chain, self.changes = old, chain, changes
        self.new, self.names = chain.program.manifest, counterparts(old, chain)

    def migration(self, graph: str) -> str:
        if self.chain.generated(graph):
            return ""
        options = [*self._nodes(graph), *self._rulings(graph)]
        unfit = [each for each in self.changes.fields if each.graph == graph and not each.fits]
        # Deepest first, so that the enclosing fields still have their old names.
        unfit.sort(key=lambda each: -len(each.path))
        body = [line for each in unfit for line in _converting(each)]
        if not (options or body):
            return ""
        strategy, version = self.chain.program.graphs[graph], self.chain.old_version(graph)
        name = re.sub(r"\W|^(?=\d)", "_", strategy.name)
        lines = [f"# First give {name} version={version + 1}."] * (version == strategy.version)
        jump = [f"to_version={strategy.version},"] if strategy.version > version + 1 else []
        lines.append(f"{'@' if body else ''}{name}.migration(")
        lines += [*_indented([f"from_version={version},", *jump, *options]), ")"]
        if body:
            lines += [f"def {name}_from_{version}(old: dict) -> dict:"]
            lines += _indented([*body, "return old"])
        return "\n".join(lines)

    def _owner(self, *nodes: str) -> str:
        """The graph whose migration should list these nodes."""
        graph = parent(nodes[-1])
        while graph and not (graph in self.new.graphs and all(is_within(n, graph) for n in nodes)):
            graph = parent(graph)
        return self.chain.raised(graph)

    def _nodes(self, graph: str) -> list[str]:
        def entry(node: str, to: str | None) -> str:
            return f"{_relative(node, graph)}: {_relative(to, graph) if to else None},"

        lines = [
            f"{entry(node, to)}  # Likely renamed. If it is another node, remove this."
            for node, to in self.changes.renamed.items()
            if self._owner(node, to) == graph
        ]
        for node in self.changes.removed:
            if self._owner(node) != graph or parent(node) in self.changes.removed:
                continue
            entries = self.old.graphs[node].entry if node in self.old.graphs else []
            if len(entries) == 1 and entries[0].to in self.names:
                lines.append(f"{entry(node, self.names[entries[0].to])}  # Its first node.")
            elif self.old.nodes[node].child and not self.old.nodes[node].detached:
                why = "This lets go of its undo. A run that waits for its child cannot move."
                lines.append(f"# {entry(node, None)}  # Removed. {why}")
            elif self.old.nodes[node].undo:
                lines.append(f"# {entry(node, None)}  # Removed. This lets go of its undo.")
            else:
                lines.append(f"# {entry(node, self._next(node))}  # Removed. This goes past it.")
        for node, (was, now) in self.changes.kinds.items():
            if self._owner(node) == graph and node in self.old.nodes:
                lines.append(
                    f"# {entry(node, node)}  # It was of kind {was}, and is of kind {now}."
                )
        return ["nodes={", *_indented(lines), "},"] if lines else []

    def _next(self, node: str) -> str:
        """The first node that still exists, following plain edges from a removed node."""
        for _ in self.old.nodes:
            if node == END or node in self.names:
                break
            plain = (e.to for e in self.old.edges(node) if not (e.on or e.conditional))
            node = next(plain, END)
        return self.names.get(node, END)

    def _rulings(self, graph: str) -> list[str]:
        kept, new = set(self.names.values()), self.new
        fresh = {node for node in self.changes.added if kept.isdisjoint(new.within(node))}
        behind = [
            node
            for node in self.changes.added
            if node in fresh
            and parent(node) not in fresh
            and self._owner(node) == graph
            and not self.chain.generated(parent(node))
            and (parent(node) or any(not kept.isdisjoint(new.within(n)) for n in new.after(node)))
        ]
        if not behind:
            return []
        lines = [f"catch_up={_listed(behind, graph)},  # Under skip=, old runs go on without them."]
        if blocks := [*dict.fromkeys(parent(node) for node in behind if parent(node) != graph)]:
            lines.append(f"# skip={_listed(blocks, graph)},  # For runs that have left these.")
        return lines


def _converting(change: FieldChange) -> Iterator[str]:
    *way, last = change.path or ("",)
    holder, depth = "old", 0
    for step in way:
        if step in (ITEMS, VALUES):
            each = f"{holder} or []" if step == ITEMS else f"({holder} or {{}}).values()"
            holder = f"item{depth or ''}"
            yield f"{'    ' * depth}for {holder} in {each}:"
            depth += 1
        else:
            holder += f"[{json.dumps(step)}]"
    name, indent = json.dumps(last), "    " * depth
    if change.change == "renamed":
        yield f"{indent}{holder}[{json.dumps(change.to)}] = {holder}.pop({name})"
    if change.change == "renamed" and change.old_type == change.new_type:
        return
    task = {
        "added": f"fill in {change.name} ({change.new_type})",
        "removed": f"keep the value of {change.name} elsewhere, or pop it",
    }.get(change.change, f"convert {change.name} from {change.old_type} to {change.new_type}")
    yield f"{indent}raise NotImplementedError({json.dumps(task)})"


def _relative(node: str, graph: str) -> str:
    return json.dumps(node.removeprefix(f"{graph}/"))


def _listed(nodes: list[str], graph: str) -> str:
    return f"[{', '.join(_relative(node, graph) for node in nodes)}]"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
