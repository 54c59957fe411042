"""What is promised of `exclusive=`, judged by the order in which the world saw nodes run."""

from collections import defaultdict

from perdure_protocol.outbox import GiveUpPlace


class Turns:
    def __init__(self, server, world):
        self.server, self.world, self.judged = server, world, 0
        self.holders = {}
        """By key: the run that last did any work, until it has ended."""
        self.lines = defaultdict(list)
        """By key: the runs that have yet to have a turn, in the order of their starts."""
        self.keyed, self.passed = set(), 0

    def lined_up(self, key, run_id):
        self.lines[key].append(run_id)

    def lets_others_pass(self, run_id):
        for line in self.lines.values():
            line[:] = [id for id in line if id != run_id]

    def check(self):
        """Call it after every move, since a run that has ended may be opened again."""
        self.holders = {key: id for key, id in self.holders.items() if not self._has_ended(id)}
        for line in self.lines.values():
            line[:] = [id for id in line if not self._has_ended(id)]
        for key, id in self.world.shifts[self.judged :]:
            execution = self.server.latest[id]
            run = execution.machine.run
            # A run that ends is not migrated, so it gets no key from a deploy that adds one.
            if not execution.open or (run.ending and id not in self.keyed):
                continue
            self.keyed |= {id, f"{id}-copy"}
            holder, line = self.holders.get(key), self.lines[key]
            assert holder in (None, id), f"two runs overlap on the key {key}: {holder} and {id}"
            self.holders[key] = id
            self.passed += holder is None
            if id in line:
                assert line[0] == id, f"a run goes out of turn: {id}, before {line[0]}"
                line.remove(id)
        self.judged = len(self.world.shifts)

    def _has_ended(self, run_id):
        """A run gives up its turn just before it closes, when it has nothing left to do.

        A `cancel --undo` may then give it more to do, for which it needs a new turn.
        """
        execution = self.server.latest[run_id]
        run = execution.machine.run
        errands = run.outbox.errands if run.ending and run.outbox else []
        leaves = any(isinstance(each, GiveUpPlace) and each.exclusive for each in errands)
        return leaves or run.told_others or not execution.open
