"""The `graph` command, which prints a strategy as a Mermaid flowchart."""

import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import typer

from perdure.cli import output
from perdure.cli.base import JsonFlag, Target, command
from perdure.cli.targets import load_family

if TYPE_CHECKING:
    from perdure_protocol.manifest import EdgeSpec, Manifest, NodeSpec

commands = typer.Typer()

_SHAPES = {
    "effect": '[["{}"]]',
    "approval": '{{{{"{}"}}}}',
    "receive": '[/"{}"/]',
    "sleep": '("{}")',
}


@command(commands)
def graph(target: Target, json: JsonFlag = False) -> None:
    """Print a strategy as a Mermaid flowchart."""
    from perdure_strategies.graph.compiler import compile_strategy

    with redirect_stdout(sys.stderr):
        manifest = compile_strategy(load_family(target)[0]).manifest
    drawn = "\n".join(["flowchart TD", *_Chart(manifest).lines("", "    ")])
    if json:
        output.print_json(
            {"strategy": manifest.name, "version": manifest.version, "mermaid": drawn}
        )
    else:
        output.say(drawn)


class _Chart:
    def __init__(self, manifest: "Manifest") -> None:
        self._manifest = manifest
        # Numbers, since a node may be called `end`, or anything else that Mermaid reserves.
        self._ids = {name: f"n{number}" for number, name in enumerate(manifest.nodes, start=1)}

    def lines(self, block: str, indent: str) -> Iterator[str]:
        from perdure_protocol.manifest import BLOCKS, leaf

        start, end = (f"{self._ids.get(block, 'n0')}_{side}" for side in ("in", "out"))
        nodes = {name: self._manifest.nodes[name] for name in self._manifest.members(block)}
        turns = " (one run at a time for a key)" * (self._manifest.exclusive and not block)
        yield f'{indent}{start}(["START{turns}"])'
        for name, spec in nodes.items():
            label = _escaped(leaf(name)) + (f" ({facts})" if (facts := _facts(spec)) else "")
            if spec.kind not in BLOCKS:
                yield indent + self._ids[name] + _SHAPES.get(spec.kind, '["{}"]').format(label)
            else:
                yield f'{indent}subgraph {self._ids[name]} ["{label}"]'
                yield from self.lines(name, f"{indent}    ")
                yield f"{indent}end"
        yield f'{indent}{end}(["END"])'
        sources = {start: self._manifest.graphs[block].entry}
        sources |= {self._ids[name]: spec.edges for name, spec in nodes.items()}
        for source, edges in sources.items():
            for edge in edges:
                # In supersteps, no edge is another's fallback.
                rivals = [edge] if self._manifest.in_supersteps(block) else edges
                yield f"{indent}{source} {_arrow(edge, rivals)} {self._ids.get(edge.to, end)}"


def _facts(spec: "NodeSpec") -> str:
    facts = [] if spec.kind == "node" else [spec.kind + " by key" * spec.keyed]
    if spec.child:
        facts = [f"child {spec.child}", *["not awaited"] * spec.detached]
    if spec.activity:
        facts.append(f"activity {spec.activity.name} on {spec.activity.task_queue}")
    if spec.queue:
        facts.append(f"queue {spec.queue}")
    facts += ["deferred"] * spec.deferred + ["undeclared routes"] * spec.undeclared
    return ", ".join(map(_escaped, facts))


def _arrow(edge: "EdgeSpec", siblings: "list[EdgeSpec]") -> str:
    if edge.handoff or edge.join:
        return "-->|handoff|" if edge.handoff else "-->|join|"
    conditions = [e for e in siblings if e.conditional and e.on == edge.on and not e.handoff]
    words: list[str] = [edge.on] if edge.on else []
    if edge.conditional:
        place = next(n for n, each in enumerate(conditions, start=1) if each is edge)
        words.append(f"when {place}" if len(conditions) > 1 else "when")
    elif conditions:
        words.append("else")
    return ("-.->" if edge.on else "-->") + (f"|{', '.join(words)}|" if words else "")


def _escaped(label: str) -> str:
    return re.sub(r"[^\w .-]", lambda found: f"#{ord(found[0])};", label)
