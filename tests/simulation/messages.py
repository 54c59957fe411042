"""What is promised of messages, judged by what people sent and what receive nodes were given."""

from perdure_protocol.events import JobEnded, Signaled, Started
from perdure_protocol.jobs import Deliver
from perdure_protocol.position import all_visits
from perdure_protocol.results import Ended, Stepped
from perdure_protocol.run import Entry
from perdure_workflows.machine.outputs import Close, Schedule
from tests.simulation.graphs import MESSAGES


class Messages:
    def __init__(self, shape, world):
        self.shape, self.world = shape, world
        self.declared = {kind for part in shape.parts.values() for kind in part.takes}
        self.accepted = set()
        self.waiting = {}
        """The body of each accepted command whose message is still owed a fate, oldest first."""
        self.offered = {}
        """The command and the node of each delivery in flight, by its job's number."""
        self.begun = set()
        """The key of each visit and the id of each message that it has been offered."""
        self.exported = []
        """What an export logged, of results that no task has seen."""
        self.overtaken = 0
        """How often a message was consumed while an older one waited."""

    def kinds(self, body):
        """The declared classes that may take a message."""
        if body.get("type") in self.declared:
            return {body["type"]}
        fields = body["message"].keys() if isinstance(body["message"], dict) else None
        return {kind for kind in self.declared if MESSAGES[kind].model_fields.keys() == fields}

    def fits(self, body, node):
        return bool(self.kinds(body) & {*self.shape.takes(node)})

    def saw(self, event, outputs, run):
        queued = {message.id for message in run.inbox}
        summaries = [each.summary for each in outputs if isinstance(each, Entry)]
        if isinstance(event, Signaled) and "message queued" in summaries:
            assert event.body["id"] not in self.accepted, "a message was queued twice"
            self.accepted.add(event.body["id"])
            self.waiting[event.body["id"]] = event.body
        elif isinstance(event, JobEnded) and event.job in self.offered:
            self._delivered(*self.offered.pop(event.job), event, summaries, run)
        elif isinstance(event, Started):  # An export applies results that no task has seen.
            for command in {command for command, _ in self.offered.values()} - queued:
                self.waiting.pop(command, None)
            if f"{len(self.waiting)} left unread" in self.exported:
                self.waiting = {}
            self.offered, self.exported = {}, []
        for output in outputs:
            if isinstance(output, Close) and self.waiting:
                unread = f"{len(self.waiting)} left unread"
                assert unread in summaries, f"a message is dropped: the log lacks '{unread}'"
                self.waiting = {}
            elif isinstance(output, Schedule) and isinstance(output.job.task, Deliver):
                self._offered(output.job, run)
        owed = self.waiting.keys()
        assert owed <= queued, f"a message is dropped: {[self.waiting[c] for c in owed - queued]}"
        assert queued <= owed, f"a message is to be consumed again: {queued - owed}"

    def _offered(self, job, run):
        node, given = job.place.node, job.task.message
        bodies = self.waiting.items() if given else ()
        command = next((c for c, body in bodies if body["message"] == given.value), None)
        if command is not None:
            self.offered[job.number] = command, node
        if (job.place.key, command) not in self.begun:  # A retry keeps its message.
            self.begun.add((job.place.key, command))
            if job.format > 1 and (command is None or self.fits(self.waiting[command], node)):
                self._none_passed_over(run, node, until=command)

    def _none_passed_over(self, run, node, until=None):
        """Older messages for this node are with visits that take them too, or are in trouble."""
        holders = {loc.visit.message: loc for loc in all_visits(run.root)}
        for command, body in self.waiting.items():
            if command == until:
                return
            if self.fits(body, node):
                loc = holders.get(command)
                assert loc and (self.fits(body, loc.visit.node) or _in_trouble(loc)), (
                    f"a message is passed over at {node}: {body}"
                )

    def _delivered(self, command, node, event, summaries, run):
        body = self.waiting.get(command)
        if body and summaries and isinstance(event.report.result, Stepped | Ended):
            [token] = body["message"].values()
            heard = {kind for _, given, kind in self.world.heard if given == token}
            assert self.fits(body, node), f"a message went to the wrong node: {body} to {node}"
            assert heard and heard <= self.kinds(body), f"a message is {body}, and came as {heard}"
            self.overtaken += command != next(iter(self.waiting))
            del self.waiting[command]
        elif "refused as invalid" in summaries and (run.format == 1 or not self.kinds(body)):
            del self.waiting[command]

    def at_rest(self, run, nodes):
        for node in nodes:
            self._none_passed_over(run, node)


def _in_trouble(loc):
    failing = (each.block and (each.block.error or each.block.failing) for each in loc.outwards())
    return loc.visit.blocked or loc.visit.failures or any(failing)
