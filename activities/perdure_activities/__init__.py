"""What a job does: nodes, effects, approvals, models and tools."""
