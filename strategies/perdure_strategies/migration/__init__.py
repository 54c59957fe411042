"""Moves a run from the graph in its manifest to a newer one, or says why it cannot.

The entry point is `move`. A worker and `perdure check` both run it. It runs no node.
"""
