"""Runs a LangGraph graph as a strategy."""
