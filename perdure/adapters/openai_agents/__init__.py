"""Runs an OpenAI Agents SDK agent as a strategy."""
