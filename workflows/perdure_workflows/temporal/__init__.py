"""Reaches Temporal, for clients and workers alike."""
