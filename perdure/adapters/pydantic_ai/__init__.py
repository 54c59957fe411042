"""Runs a Pydantic AI agent as a strategy."""
