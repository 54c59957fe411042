"""Decides which open requests and granted approvals stay valid through a migration."""

from dataclasses import dataclass

from perdure_protocol.decisions import Decision, Grant, Request, Terms, shown_values
from perdure_protocol.manifest import END, Manifest, parent
from perdure_protocol.position import Visit
from perdure_strategies.migration.chain import Chain, Converted
from perdure_strategies.migration.lines import Level
from perdure_strategies.migration.missed_nodes import MissedNodes


@dataclass
class Approvals:
    old: Manifest
    chain: Chain

    def request(self, request: Request, old: str, new: str, scope: Converted) -> Request | None:
        """The request at the new approval. None if a person must be asked again."""
        request = request.model_copy(deep=True)
        for decision in (request.decision, *(ballot.decision for ballot in request.ballots)):
            if decision is not None:
                decision.node = new
        if request.decision is not None and not request.decision.approved:
            return request  # A rejection or expiry holds, even if the question has changed.
        before, terms = request.terms, self.chain.program.terms(new, scope.new)
        same_people = (terms.approvers, terms.quorum) == (before.approvers, before.quorum)
        if not (same_people and terms.takes_answer(before.answer_schema)):
            return None
        # Edits and answers refer to the old state's fields, and converters never see them.
        given = [ballot.decision for ballot in request.ballots]
        if any(each.edit or each.answer is not None for each in given) and (
            self.chain.converters(parent(new)) or not {*before.editable} <= {*terms.editable}
        ):
            return None
        if not self._holds(Grant(node=old).for_terms(before), new, terms, scope):
            return None
        request.terms = terms
        return request

    def carry_questions(self, visit: Visit) -> list[str]:
        """For a node that asks from inside. Only running it can tell whether it still asks the
        same, so that is left to its next attempt. Returns the node if it must ask anew."""
        if not (visit.request or visit.answers):
            return []
        visit.request = request = visit.request and visit.request.model_copy(deep=True)
        if request and request.decision and not request.decision.approved:
            return []
        if self.chain.asks_again(visit.node) and not visit.doubt:
            visit.request, visit.answers, visit.reasked = None, None, True
            return [visit.node]
        visit.verify = request is not None
        return []

    def carry_grants(self, levels: list[Level], missed: MissedNodes) -> list[str]:
        """Copies the old frames' grants to the new frames. Returns the approvals to ask again."""
        program, voided = self.chain.program, []
        grants = [grant for frame in missed.frames for grant in frame.grants]
        for grant in grants:
            node = missed.successor(grant.node)
            if node is None or program.manifest.nodes[node].kind != "approval":
                continue
            owner = self.chain.home(parent(node))
            level = next((each for each in levels if each.frame.graph == owner), None)
            if level is None:
                continue
            carried = Grant(node=node, guards=program.guards.get(node))
            if grant.route is not None:
                route = END if grant.route == END else missed.successor(grant.route)
                # If no edge leads there now, catch_up or skip has covered the node in its place.
                targets = {edge.to for edge in program.manifest.edges(node) if edge.on is None}
                carried.route = route if route in targets else None
            if carried.guards is not None and grant.guards is not None:
                # An approval splits into grants as its effects run. Keep their guards separate.
                others = (each for each in grants if each.node == grant.node and each is not grant)
                theirs = {missed.successor(n) for each in others for n in each.guards or []}
                carried.guards = [name for name in carried.guards if name not in theirs]
            if grant.shown is not None:
                terms = program.terms(node, level.scope.new)
                if self._holds(grant, node, terms, level.scope):
                    carried = carried.for_terms(terms)
                else:
                    voided.append(node)
            level.frame.grants.append(carried)
        return voided

    def _holds(self, grant: Grant, new: str, terms: Terms, scope: Converted) -> bool:
        """Whether what a person saw at the old approval is what the new one would show."""
        if self.chain.asks_again(new):
            return False
        if grant.holds(terms):
            return True
        # Trust a difference that a converter made in the shown values, but no other difference.
        spec = self.old.nodes[grant.node]
        shown = shown_values(scope.old, spec.show, spec.subject)
        unchanged_until_converted = grant.holds(Terms(question=terms.question, shown=shown))
        return unchanged_until_converted and bool(self.chain.converters(parent(new)))


def renamed(decision: Decision | None, missed: MissedNodes) -> Decision | None:
    """Renames the node in a frame's latest decision, which nodes read as `ctx.decision`."""
    node = decision and missed.successor(decision.node)
    return decision.model_copy(update={"node": node}) if decision and node else decision
