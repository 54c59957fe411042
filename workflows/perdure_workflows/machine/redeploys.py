"""Follows a deploy that changes a graph's options, and not its nodes, edges or states."""

from perdure_protocol import limits
from perdure_protocol.format1_rules import Rule
from perdure_protocol.manifest import Manifest
from perdure_protocol.run import Run
from perdure_workflows.machine import inbox, tickets
from perdure_workflows.machine.approvals import open_requests


def adopt_options(run: Run, manifest: Manifest) -> None:
    changed = Rule.REDEPLOYS_RECHECK.applies(run) and manifest.options != run.graph.options
    run.manifest = manifest
    run.option_changes += changed
    # Workers of two deploys would otherwise keep making work for each other.
    if changed and run.option_changes <= limits.OPTION_CHANGES:
        look_again(run)


def look_again(run: Run) -> None:
    """Has workers check the open requests and the queued messages by the code that they have."""
    if Rule.REDEPLOYS_RECHECK.applies(run):
        inbox.forget_takers(run)
        tickets.rekey(run)
        for loc, _ in open_requests(run):
            loc.visit.verify = True
