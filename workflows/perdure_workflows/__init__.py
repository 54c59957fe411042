"""The machine, the Temporal workflow around it, and the reading and steering of runs."""
