"""A user's state class: how it is saved and loaded, and what it may hold."""
