"""Waitlists, through which runs wait for a key: for its events, or for its turn."""
