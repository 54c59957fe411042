"""Real worker processes, set up by OTEL_* alone, export to an OTLP receiver on loopback."""

import json
from collections import Counter

from tests.operations.collector import plain, the_root
from tests.support.waiting import eventually

REFUND = """
    import logging, os
    from opentelemetry import trace
    from pydantic import BaseModel
    from perdure import END, START, Context, Strategy
    from tests.support import bank

    VERSION = int(os.environ["VERSION"])

    class Refund(BaseModel):
        card: str

    refund = Strategy(os.environ["STRATEGY"], Refund, version=VERSION)

    @refund.node(backoff=0.01)
    def lookup(state: Refund, ctx: Context) -> None:
        if ctx.attempt == 1:
            raise ConnectionError(f"no answer about {state.card}")

    review = refund.approval("review", question="Refund it?", show=["card"])

    @refund.node
    def fraud_check(state: Refund) -> None: ...

    @refund.effect(idempotent=True)
    def pay(state: Refund, ctx: Context) -> None:
        with trace.get_tracer("shop").start_as_current_span("prepare"):
            logging.getLogger("shop").warning("paying\\nnow")
        bank.call("pay", ctx.key)

    if VERSION == 1:
        refund.chain(START, lookup, review, pay, fraud_check, END)
    else:
        @refund.node
        def notify(state: Refund) -> None: ...

        refund.chain(START, lookup, review, pay, fraud_check, notify, END)
"""
CARD = "4111-secret"


async def test_a_run_is_one_trace_across_a_kill_a_migration_and_new_histories(
    project, client, bank, collector
):
    file = project.write("refund.py", REFUND)
    options = "--segment-events", 5
    first = await project.worker(file, *options, env=collector.env | {"VERSION": "1"})
    run = await client.start(project.name, {"card": CARD})
    execution = (await client.temporal.get_workflow_handle(run.id).describe()).run_id
    assert (await run.wait()).status == "waiting"
    bank.hold("pay")
    await run.approve(by="ada")
    # What a process has not yet exported dies with it, so let it send what it has so far.
    await eventually(lambda: bank.calls("pay") and collector.named("prepare"))
    await eventually(lambda: collector.total("perdure.steps") == 2)
    await eventually(lambda: collector.total("perdure.approval.wait"))
    await eventually(lambda: collector.named("approval review"))
    first.kill()
    bank.release("pay")

    env = collector.env | {"VERSION": "2", "OTEL_LOGS_EXPORTER": "otlp", "OTEL_SERVICE_NAME": "two"}
    assert CARD.encode() not in collector.raw and not collector.logs
    second = await project.worker(file, "--log-format", "json", env=env)
    await run.result()
    assert await second.stop() == 0
    assert (await client.temporal.get_workflow_handle(run.id).describe()).run_id != execution

    spans = collector.spans
    root = the_root(spans)
    assert root.name == f"run {project.name}"
    assert root.attributes["perdure.run.id"] == run.id
    assert (root.attributes["perdure.status"], root.attributes["perdure.version"]) == (
        "completed",
        2,
    )
    assert all(root.start <= span.start <= span.end <= root.end + 10**6 for span in spans)
    assert {span.resource["service.name"] for span in spans} == {"perdure-worker", "two"}
    assert Counter(span.name for span in spans if span.name != "seal") == {
        root.name: 1,
        "step lookup": 2,
        "ask review": 1,
        "approval review": 1,
        "conclude review": 1,
        "step pay": 2,
        "prepare": 2,
        "migrate": 1,
        "migrated": 1,
        "step fraud_check": 1,
        "step notify": 1,
    }
    lost, paid = sorted(collector.named("step pay"), key=lambda span: span.start)
    assert (lost.failed, lost.attributes["error.type"], paid.failed) == (True, "WorkerLost", False)
    assert [span.parent for span in collector.named("prepare")] == [lost.id, paid.id]
    assert paid.attributes["perdure.effect.key"] == bank.done("pay")[0]["key"]
    assert collector.named("step lookup")[0].attributes["error.type"] == "ConnectionError"
    assert CARD.encode() not in collector.raw

    # The second worker replayed what the first had counted.
    counts = {"runs.started": 1, "runs.closed": 1, "steps": 5, "retries": 2, "tries.lost": 1}
    counts |= {"migrations": 1, "approval.wait": 1}
    assert {name: collector.total(f"perdure.{name}") for name in counts} == counts

    assert f"[run_id={run.id} node=pay trace_id={root.trace}] paying" in first.output
    lines = [json.loads(line) for line in second.output.splitlines() if line.startswith("{")]
    [line] = [line for line in lines if line["logger"] == "shop"]
    prepared = collector.named("prepare")[1]
    where = {"run_id": run.id, "node": "pay", "trace_id": root.trace, "span_id": prepared.id}
    assert line.items() >= (where | {"message": "paying\nnow"}).items()
    [record] = [record for record in collector.logs if record.body.string_value == "paying\nnow"]
    assert (record.trace_id.hex(), record.span_id.hex()) == (root.trace, prepared.id)
    assert plain(record.attributes) == {"perdure.run.id": run.id, "perdure.path": "pay"}
