"""Moves a run to a newer graph, or says why it cannot. It runs no node. Start at `move.migrate`."""
