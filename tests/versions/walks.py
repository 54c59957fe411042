"""Graphs with routers and loops, one walk through each, and a guard on one of its edges."""

import random
from dataclasses import dataclass
from itertools import pairwise


@dataclass
class Walk:
    edges: dict[str, list[str]]
    steps: list[str]
    """From "n0" to "last". The run waits at `steps[stop]`."""
    stop: int
    guarded: tuple[str, str]

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        names = [*(f"n{i}" for i in range(draw.randint(3, 6))), "last"]
        edges = {
            name: sorted({names[i + 1], *draw.sample(names, draw.choice([0, 1, 1, 2]))} - {name})
            for i, name in enumerate(names[:-1])
        }
        steps = ["n0"]
        while (at := steps[-1]) != "last":
            steps.append(draw.choice(edges[at]) if len(steps) < 9 else names[names.index(at) + 1])
        source = draw.choice(names[:-1])
        return cls(edges, steps, draw.randrange(len(steps)), (source, draw.choice(edges[source])))

    def targets(self, name, version):
        """Each node that an edge leads to, with the step of the walk that this edge is for."""
        is_guarded = (version == 2 and (name, to) == self.guarded for to in self.edges[name])
        return {
            "guard" if each else to: to
            for to, each in zip(self.edges[name], is_guarded, strict=True)
        }

    def next(self, log):
        return self.steps[len(without_guard(log))]

    @property
    def came_by_the_guard(self):
        """Whether the run took that edge: just now, or on a way with no loop."""
        before = self.steps[: self.stop + 1]
        took = [*pairwise(before)]
        return self.guarded in (took if len({*before}) == len(before) else took[-1:])

    def check(self, log):
        assert without_guard(log) == self.steps
        waited = [i for i, name in enumerate(log) if name != "guard"][self.stop]
        assert "guard" in log[:waited] or not self.came_by_the_guard


def without_guard(log):
    return [name for name in log if name != "guard"]
