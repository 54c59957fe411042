"""Defines the metrics. No attribute holds a run id or an item index, to keep cardinality low."""

from opentelemetry import metrics

_SECONDS = [0.01 * 2**power for power in range(14)]  # As the GenAI conventions advise.
_TOKENS = [4.0**power for power in range(14)]  # Likewise.
_WAITS = [1.0, 10, 60, 300, 900, 3600, 4 * 3600, 86400, 3 * 86400, 7 * 86400, 30 * 86400]


class Instruments:
    def __init__(self) -> None:
        self.meter = metrics.get_meter_provider().get_meter("perdure")
        counter = self.meter.create_counter

        def histogram(name: str, unit: str, about: str, buckets: list[float]) -> metrics.Histogram:
            return self.meter.create_histogram(
                name, unit, about, explicit_bucket_boundaries_advisory=buckets
            )

        self.started = counter("perdure.runs.started", "{run}", "Runs begun, forked or imported.")
        self.closed = counter("perdure.runs.closed", "{run}", "Runs that closed.")
        self.blocked = counter("perdure.runs.blocked", "{run}", "Times that a run became blocked.")
        self.migrations = counter("perdure.migrations", "{run}", "Runs moved to another graph.")
        self.rollbacks = counter("perdure.rollbacks", "{run}", "Rollbacks and unwindings begun.")
        self.steps = counter("perdure.steps", "{step}", "Steps recorded in history.")
        self.retries = counter("perdure.retries", "{try}", "Tries of a step after its first.")
        self.lost = counter("perdure.tries.lost", "{try}", "Tries whose worker gave no answer.")
        self.tokens = counter("perdure.tokens", "{token}", "Tokens recorded in runs' usage.")
        self.cost = counter("perdure.cost", "", "Cost recorded in runs' usage.")
        self.try_duration = histogram("perdure.try.duration", "s", "One try of a step.", _SECONDS)
        self.approval_wait = histogram(
            "perdure.approval.wait", "s", "From a request to its outcome.", _WAITS
        )
        self.model_duration = histogram(
            "gen_ai.client.operation.duration", "s", "GenAI operation duration.", _SECONDS
        )
        self.model_tokens = histogram(
            "gen_ai.client.token.usage", "{token}", "Input and output tokens used.", _TOKENS
        )
