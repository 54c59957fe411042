"""Graphs with routers and effects, a few edits of each, and the ways that a run may go."""

import random
import re
from dataclasses import dataclass, replace
from itertools import pairwise, product

from perdure import END

Edges = dict[str, list[str]]
"""Each router takes the first of its routes."""


@dataclass
class Rerouting:
    name: str
    old: Edges
    new: Edges
    stop: str
    """Where the run waits."""
    must_catch_up: bool = False

    @classmethod
    def drawn(cls, title, draw):
        names = ["first", *(f"{draw.choice(['pay', 'n'])}{i}" for i in range(draw.randint(3, 6)))]

        def routes(name, most):
            later = [*names[names.index(name) + 1 :], END]
            return draw.sample(later[:3], min(most, len(later[:3])))

        old = reached({name: routes(name, draw.choice([1, 2, 2])) for name in names})
        names = [*old]
        if draw.random() < 0.4:  # A loop, which no run takes.
            head, tail = sorted(draw.choices(names, k=2), key=names.index)
            old[tail].append(head)
        stop = draw.choice(walk(old, "first"))
        new = {name: [*targets] for name, targets in old.items()}
        if len(names) > 2 and draw.random() < 0.3:
            one, other = draw.sample(names[1:], 2)
            swap = {name: name for name in (*names, END)} | {one: other, other: one}
            new = {swap[name]: [swap[to] for to in new[name]] for name in names}
            names = [*new]
        for number in range(draw.randint(1, 2)):
            source, kind = draw.choice(names), draw.random()
            if kind < 0.3 and source not in ("first", stop):
                other = f"pay_other{number}" if kind < 0.18 else None
                new = replaced(new, source, other, draw)
                names = [name for name in names if name in new]
                continue
            if draw.random() < 0.7:
                names.insert(names.index(source) + 1, f"{draw.choice(['pay', 'n'])}_new{number}")
                target = names[names.index(source) + 1]
                new[target] = routes(target, draw.choice([1, 2]))
            else:
                [target] = routes(source, 1)
            # It takes the place of a route, or becomes the last.
            place = draw.randrange(len(new[source]) + 1)
            new[source][place : place + 1] = [target]
            new[source] = [*dict.fromkeys(new[source])]
        return cls(title, old, reached(new), stop)

    def pays(self, name):
        return name.startswith("pay") and name != self.stop

    async def follow_advice(self, harness, build):
        """Lists what `check` names under catch_up. Gives that version, if it is beyond doubt."""
        listed = []
        while True:
            (new := build(self.new, 2)).migration(from_version=1, catch_up=[*listed])
            [run] = (await harness.check(new)).runs
            if not (named := re.search(r"'(\w+)' now comes before", run.reason or "")):
                is_sure = run.verdict == "migrates" and "warns" not in str(run.reason)
                return new if is_sure and (listed or not self.must_catch_up) else None
            assert named[1] not in listed, run.reason
            listed.append(named[1])

    def check(self, status, paid):
        """It pays nothing twice, and only what the new graph would: from its start, from where
        the run stood, or from a node that every way there by its own routes now passes."""
        way = walk(self.old, "first")
        done = way[: way.index(self.stop)]
        its = {**self.new}
        for name, taken in pairwise([*done, self.stop]):
            routes = {*its.get(name, ())}
            its[name] = sorted(routes & {taken} or routes - {*self.old[name][1:]})
        its = its if self.stop in reached(its) else self.new
        starts = [name for name in self.new if self.stop not in reached(its | {name: []})]
        due = {name for start in [*starts, self.stop] for name in walk(self.new, start)}
        assert status.version == 2
        assert status.status == "completed" or "leaves behind" in status.reason, status
        assert len(paid) == len({*paid}), (self, paid)
        assert {*paid} <= {*done, *walk(self.new, "first"), *due}, (self, paid)
        for pair in product({*paid} & {*done}, {*paid} - {*done}):
            assert go_together(self.old, *pair) or go_together(self.new, *pair), (self, pair)


def reroutings(seed):
    """A test takes the first that `check` lets through: for an odd seed, with a catch-up."""
    draw = random.Random(seed)
    for number in range(100):
        yield replace(Rerouting.drawn(f"order{number}", draw), must_catch_up=seed % 2 == 1)
    raise AssertionError("check let no run through.")


def replaced(edges, node, other, draw):
    """Removes a node, or puts a router before it that may choose `other` in its place."""
    router = f"router_{other}"
    way = router if other else edges[node][0]
    new = {n: [*dict.fromkeys(way if to == node else to for to in edges[n])] for n in edges}
    if other:
        return new | {router: draw.sample([node, other], 2), other: [edges[node][0]]}
    return {name: new[name] for name in new if name != node}


def go_together(edges, one, other):
    """Whether some way passes both."""
    known = one in edges and other in edges
    return known and (other in reached(edges, one) or one in reached(edges, other))


def walk(edges, name):
    return [] if name == END else [name, *walk(edges, edges[name][0])]


def reached(edges, start="first"):
    found = [start]
    for name in found:
        found += [to for to in edges[name] if to != END and to not in found]
    return {name: edges[name] for name in edges if name in found}
