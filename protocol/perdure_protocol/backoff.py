"""How long a retry waits. Each wait is twice the last, up to a cap."""


def after_failure_seconds(first: float, failures: int) -> float:
    """A node raised. `first` is its `backoff`, and `failures` counts those before this one."""
    return _doubled(first, failures, cap=max(first, 60.0))


def after_interruption_ms(interruptions: int) -> int:
    """A worker or the store was lost. The machine reads this, so it is a part of the format."""
    return int(_doubled(25, interruptions, cap=30_000))


def _doubled(first: float, times: int, *, cap: float) -> float:
    return min(first * (1 << min(times, 30)), cap)
