"""Run an agent's strategy graph as a Temporal workflow."""
