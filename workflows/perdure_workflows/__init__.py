"""The machine, the Temporal workflow around it, and the code that reads and commands runs."""
