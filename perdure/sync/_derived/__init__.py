"""Written by `python -m tests.application.derive_sync`, from the async classes. Do not edit."""
