"""Requests to model servers."""
