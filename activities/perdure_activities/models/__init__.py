"""Requests to model servers. `gateway` is the way in, and `adapter` is what each API implements."""
