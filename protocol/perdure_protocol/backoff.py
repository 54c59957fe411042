"""Computes the wait before a retry. Each wait is twice the last, up to a cap."""


def after_failure_seconds(first: float, failures: int) -> float:
    """The wait after a node raised. `first` is its `backoff`; `failures` counts earlier ones."""
    return _doubled(first, failures, cap=max(first, 60.0))


def after_interruption_ms(interruptions: int) -> int:
    """The wait after losing a worker or the store. The machine uses it: it is in the format."""
    return int(_doubled(25, interruptions, cap=30_000))


def _doubled(first: float, times: int, *, cap: float) -> float:
    return min(first * (1 << min(times, 30)), cap)
