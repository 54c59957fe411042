"""Starts runs, reads them and sends them commands. None of it needs a worker."""
