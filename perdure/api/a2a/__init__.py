"""A strategy as an A2A agent, and a run as its task."""
