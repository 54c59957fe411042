"""The machine, the fold, and the Temporal workflow around them. Deterministic."""
