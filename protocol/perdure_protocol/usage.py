"""A run's usage, and the budget that limits it."""

from datetime import timedelta

from pydantic import ConfigDict, Field, field_validator

from perdure_protocol.records import View


class Usage(View):
    """What a step or a run spent. `seconds` is time inside nodes, not time spent waiting."""

    model_config = ConfigDict(frozen=True)

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0
    cached_tokens: int = 0
    """The part of `input_tokens` that the provider read from its cache."""
    cache_write_tokens: int = 0
    """The part of `input_tokens` that the provider wrote to its cache."""
    reasoning_tokens: int = 0
    """The part of `output_tokens` that the model spent on reasoning."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            requests=self.requests + other.requests,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost=round(self.cost + other.cost, 9),
            seconds=round(self.seconds + other.seconds, 3),
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
        )


def beyond(usage: Usage, counted: Usage) -> Usage:
    return Usage(**{name: round(max(0, n - getattr(counted, name)), 9) for name, n in usage})


class Budget(View):
    """Limits on a run's usage, nested work included. A spent one blocks the run until raised."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    tokens: int | None = Field(default=None, ge=0)
    cost: float | None = Field(default=None, ge=0)
    requests: int | None = Field(default=None, ge=0)
    seconds: float | timedelta | None = None

    @field_validator("seconds")
    @classmethod
    def _as_seconds(cls, value: float | timedelta | None) -> float | None:
        return value.total_seconds() if isinstance(value, timedelta) else value

    def _limits(self) -> dict[str, float]:
        """The limits that are set, under the names that `Usage` gives them."""
        return self.model_dump(exclude_none=True)
