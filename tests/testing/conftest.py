from perdure.pytest_plugin import harness

__all__ = ["harness"]
