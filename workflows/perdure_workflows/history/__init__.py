"""Reads a run back from Temporal's history. It needs no worker, and writes nothing."""
