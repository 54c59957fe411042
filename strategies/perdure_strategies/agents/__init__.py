"""Agents, built from the same blocks as any other strategy. Nothing here does I/O."""
