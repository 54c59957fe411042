"""What holds of a call under both agent adapters. Each runs these with a `kit` of its own."""

import uuid
from dataclasses import dataclass, field
from typing import Annotated, Any

import pytest
from pydantic import AfterValidator, BaseModel, Field

import perdure

GO = {"prompt": "Go."}
PAY, BARE, WAIT = ("refund", {"cents": 500}), ("refund", {}), ("wait", {})
ASKS = {"refund": {"approval": True}}


def fresh():
    return uuid.uuid4().hex


class Line(BaseModel):
    cents: int
    ref: str = Field(default_factory=fresh, alias="reference")


@dataclass
class Row:
    cents: int
    ref: str = field(default_factory=fresh)


@dataclass
class Notes:
    paid: bool = False
    loose: dict = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


@dataclass
class Budget:
    left: int = 1000


@dataclass
class SummedBudget:
    left: Annotated[int, perdure.Merge.sum] = 1000


def wait() -> str:
    return ""


def paying(paid, default=500):
    def refund(cents: int = default) -> str:
        paid.append(cents)
        return "re_1"

    return refund


def renamed(paid):
    def refund(amount: int | None = None) -> str:
        paid.append(amount)
        return "re_1"

    return refund


def undoing(undo):
    return {"refund": {"undo": undo}, "wait": {"approval": True}}


async def waiting(harness, strategy, given=GO):
    run = await harness.start(strategy, given)
    [request] = (await run.wait()).approvals
    return run, request


class Removal:
    @pytest.mark.parametrize(("stays", "to"), [(False, None), (True, perdure.END)])
    async def test_the_model_hears_that_the_call_did_not_run(self, kit, harness, stays, to):
        kit.script(PAY)
        run, _ = await waiting(harness, kit.desk(refund := paying(paid := []), effects=ASKS))
        await run.approve()
        new = kit.desk(refund, effects=ASKS, version=2) if stays else kit.desk(wait, version=2)
        new.migration(from_version=1, nodes={"tools/refund": to})
        harness.deploy(new)
        assert (await run.wait()).status == "completed"
        assert paid == [] and "This call did not run" in kit.told()

    async def test_a_call_that_is_resolved_with_no_result_is_done(self, kit, harness):
        kit.script(PAY)
        harness.crash(at="tools/refund")
        run = await harness.start(kit.desk(paying([])), GO)
        await run.wait()
        verdict = await run.resolve(done=True, set={"receipt": "re_1"})
        assert "no field 'receipt'. Give what the tool returned as `result`" in verdict.reason
        await run.resolve(done=True)
        await run.result()
        assert kit.told() == "Done."

    async def test_an_edit_that_waits_is_not_dropped_with_its_approval(self, kit, harness):
        kit.script(PAY)
        run, _ = await waiting(harness, kit.desk(refund := paying(paid := []), effects=ASKS))
        await run.pause()
        await run.approve(edit={"cents": 100})
        new = kit.desk(refund, version=2)
        nodes = {"tools/refund.approval": "tools/refund", "tools/declined": None}
        new.migration(from_version=1, nodes=nodes)
        [checked] = (await harness.check(new)).runs
        assert "a decision waits there" in checked.reason and paid == []

    async def test_a_reconcile_that_gives_false_settles_nothing(self, kit, harness):
        kit.script(PAY)
        harness.crash(at="tools/refund")
        effects = {"refund": {"reconcile": lambda: False}}
        run = await harness.start(kit.desk(paying(paid := []), effects=effects), GO)
        assert "its reconcile returned False" in (await run.wait()).reason and paid == [500]


class Kept:
    @pytest.mark.parametrize(("then", "now"), [(None, 100), (100, None), (100, 100)])
    async def test_it_stands_only_for_the_arguments_that_were_approved(
        self, kit, harness, then, now
    ):
        kit.script(PAY)
        run, _ = await waiting(harness, kit.desk(paying(paid := []), effects=ASKS))
        await run.approve(edit=then and {"cents": then})
        await run.result()
        await run.rollback(0, keep=["tools/refund"])
        await run.wait()
        await run.approve(edit=now and {"cents": now})
        status = await run.wait()
        assert (status.status, paid) == ("completed" if then == now else "blocked", [then or 500])
        assert then == now or "other arguments were approved then" in status.reason

    @pytest.mark.parametrize("data", [Budget, SummedBudget])
    async def test_what_it_wrote_does_not_replace_a_newer_value(self, kit, harness, data):
        def spend(budget):
            budget.left -= 500

        kit.script(PAY)
        strategy = kit.desk(kit.with_data(spend), data=data)
        await (run := await harness.start(strategy, GO | {kit.field: {}})).result()
        await run.rollback(0, keep=["tools/refund"], set={f"{kit.field}.left": 600})
        if data is Budget:
            assert f"a call changed '{kit.field}.left'" in (await run.wait()).reason
        else:
            assert getattr(await run.result(), kit.field).left == 100


class Defaults:
    async def test_the_tool_gets_the_default_that_was_approved(self, kit, harness):
        kit.script(BARE)
        run, request = await waiting(harness, kit.desk(paying([]), effects=ASKS))
        await run.approve()
        harness.deploy(kit.desk(paying(paid := [], 50_000), effects=ASKS, version=2))
        await run.wait()
        assert (request.shown, paid) == ({"cents": 500}, [500])

    async def test_a_new_default_is_shown_before_it_is_used(self, kit, harness):
        def refund(cents: int, fee: int = 99) -> None:
            paid.append((cents, fee))

        kit.script(PAY)
        (run, _), paid = await waiting(harness, kit.desk(paying([]), effects=ASKS)), []
        await run.approve()
        harness.deploy(kit.desk(refund, effects=ASKS, version=2))
        [again] = (await run.wait()).approvals
        assert (again.shown, paid) == ({"cents": 500, "fee": 99}, [])
        await run.approve(again.id)
        await run.wait()
        assert (paid, kit.told().count("reviewer")) == ([(500, 99)], 0)

    @pytest.mark.parametrize("done", [True, False])
    async def test_nor_is_it_used_by_the_retry_of_a_call_in_doubt(self, kit, harness, done):
        def build(number, refund):
            options = {"approval": True, "idempotent": True, "retries": 0}
            return kit.desk(refund, effects={"refund": options}, version=number)

        def refund(cents: int) -> None:
            raise TimeoutError

        kit.script(PAY)
        (run, _), paid = await waiting(harness, build(1, refund)), []
        await run.approve()
        await run.wait()

        def refund(cents: int, fee: int = 99) -> None:
            paid.append((cents, fee))

        harness.deploy(build(2, refund))
        await run.resume()
        assert "its tool has gained 'fee', so a retry is another call" in (await run.wait()).reason
        await run.resolve(done=done)
        status = await run.wait()
        assert (status.status, paid) == ("completed" if done else "waiting", [])
        assert done or status.approvals[0].shown == {"cents": 500, "fee": 99}

    async def test_a_default_is_neither_validated_nor_counted_as_given(self, kit, harness):
        class Patch(BaseModel):
            name: str | None = None
            email: str | None = None

        def refund(patch: Patch, cents: Annotated[int, AfterValidator(lambda v: v * 100)] = 5):
            seen.append((patch.model_dump(exclude_unset=True), cents))

        kit.script(("refund", {"patch": {"name": "Ada"}}))
        (run, request), seen = await waiting(harness, kit.desk(refund, effects=ASKS)), []
        await run.approve()
        await run.result()
        assert request.shown == {"patch": {"name": "Ada", "email": None}, "cents": 5}
        assert seen == [({"name": "Ada"}, 5)]

    @pytest.mark.parametrize("cents", [500, "500"])
    async def test_a_renamed_argument_is_never_left_to_its_default(self, kit, harness, cents):
        kit.script(("refund", {"cents": cents}))
        run, _ = await waiting(harness, kit.desk(paying([]), effects=ASKS))
        await run.approve()
        new = kit.desk(renamed(paid := []), effects=ASKS, version=2)
        [checked] = (await harness.check(new)).runs
        harness.deploy(new)
        await run.wait()
        assert "'cents'" in checked.reason and paid == []

    async def test_check_names_a_renamed_argument_that_had_its_default(self, kit, harness):
        kit.script(BARE)
        await waiting(harness, kit.desk(paying([]), effects=ASKS))
        [checked] = (await harness.check(kit.desk(renamed([]), effects=ASKS, version=2))).runs
        assert "cents" in checked.reason and "raised" not in checked.reason

    async def test_check_refuses_a_renamed_field_of_a_model(self, kit, harness):
        class Renamed(BaseModel):
            amount: int | None = None

        def build(number, kind):
            def refund(line: kind, note: str = "") -> None: ...

            return kit.desk(refund, effects=ASKS, version=number)

        kit.script(("refund", {"line": {"cents": 500}}))
        await waiting(harness, build(1, Line))
        [checked] = (await harness.check(build(2, Renamed))).runs
        assert checked.verdict == "blocked" and "'line.cents' would be lost" in checked.reason

    async def test_a_call_that_waits_its_turn_does_not_lose_an_argument(self, kit, harness):
        def build(number, refund):
            return kit.desk(wait, refund, data=Notes, effects=undoing(wait), version=number)

        kit.script([WAIT, PAY])
        run, _ = await waiting(harness, build(1, paying([])), GO | {kit.field: {}})
        await run.approve()
        harness.deploy(build(2, renamed(paid := [])))
        assert ((await run.wait()).status, paid) == ("completed", []) and "cents" in kit.told()

    @pytest.mark.parametrize("is_renamed", [False, True])
    async def test_an_undo_gets_what_was_paid_or_blocks(self, kit, harness, is_renamed):
        def undo(cents=0, amount=0):
            undone.append(cents or amount)

        kit.script(BARE, WAIT)
        run, _ = await waiting(harness, kit.desk(paying([]), wait, effects=undoing(undo)))
        refund, undone = renamed([]) if is_renamed else paying([], 900), []
        harness.deploy(kit.desk(refund, wait, effects=undoing(undo), version=2))
        await run.cancel(undo=True)
        outcome = ((await run.wait()).status, undone)
        assert outcome == (("blocked", []) if is_renamed else ("canceled", [500]))


class Factories:
    async def test_all_get_the_same_values_also_after_an_edit(self, kit, harness):
        def refund(lines: list[Line], row: Row, ref: str = Field(default_factory=fresh)) -> None:
            seen.append([lines[0].ref, row.ref, ref])

        def hook(lines, row, ref):
            seen.append([lines[0].ref, row.ref, ref])
            return True

        kit.script(("refund", {"lines": [{"cents": 5}], "row": {"cents": 5}}), WAIT)
        effects = undoing(hook) | {"refund": {"approval": True, "undo": hook, "reconcile": hook}}
        (run, request), seen = await waiting(harness, kit.desk(refund, wait, effects=effects)), []
        harness.crash(at="tools/refund")
        await run.approve(edit={"row": {"cents": 1}})
        await run.wait()
        await run.cancel(undo=True)
        await run.wait()
        shown = request.shown
        assert seen == [[shown["lines"][0]["reference"], seen[0][1], shown["ref"]]] * 3

    async def test_a_kept_outcome_finds_its_call_and_keeps_its_value(self, kit, harness):
        def refund(line: Line, note: str = "") -> None:
            seen.append(line.ref)

        kit.script(("refund", {"line": {"cents": 5}}), WAIT)
        effects, seen = undoing(lambda line: seen.append(line.ref)), []
        run, _ = await waiting(harness, kit.desk(refund, wait, effects=effects))
        await run.rollback(0, keep=["tools/refund"])
        assert (await run.wait()).approvals
        await run.cancel(undo=True)
        await run.wait()
        assert seen == [seen[0]] * 2

    async def test_a_value_that_cannot_be_settled_blocks_before_the_effect(self, kit, harness):
        def refund(ref: Annotated[str, AfterValidator(lambda v: v + fresh())]) -> None:
            paid.append(ref)

        kit.script(("refund", {"ref": "A"}))
        effects, paid = {"refund": {"reconcile": lambda ref: None}}, []
        status = await (await harness.start(kit.desk(refund, effects=effects), GO)).wait()
        assert "'ref' gets another value each time" in status.reason and paid == []


class Changes:
    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            (lambda notes: notes.loose.update({7: True}), "has int keys"),
            (lambda notes: notes.loose.update(pair=("A", 1)), "holds a tuple"),
            (lambda notes: setattr(notes, "done", True), "it set 'done'"),
            (lambda notes: setattr(notes.rows[0], "done", True), "Row does not store"),
        ],
    )
    async def test_one_that_would_not_come_back_blocks(self, kit, harness, change, cause):
        kit.script(PAY)
        strategy = kit.desk(kit.with_data(change), data=Notes)
        run = await harness.start(strategy, GO | {kit.field: {"rows": [{"cents": 1}]}})
        status = await run.wait()
        assert status.status == "blocked" and cause in status.reason

    async def test_one_that_the_instructions_make_is_checked_too(self, kit, harness):
        strategy = kit.desk(data=Notes, instructing=lambda notes: notes.loose.update({7: True}))
        run = await harness.start(strategy, GO | {kit.field: {}})
        assert "has int keys" in (await run.wait()).reason

    @pytest.mark.parametrize("how", ["resolve", "reconcile", "reconcile that notes it"])
    async def test_a_guard_that_a_crash_has_lost_does_not_pay_twice(self, kit, harness, how):
        def pay_once(notes):
            paid.extend([] if notes.paid else [500])
            notes.paid = True

        def find(ctx):
            getattr(ctx.outer, kit.field).paid = how != "reconcile"
            return "re_1"

        kit.script(PAY, PAY)
        harness.crash(at="tools/refund")
        effects, paid = {} if how == "resolve" else {"refund": {"reconcile": find}}, []
        strategy = kit.desk(kit.with_data(pay_once), data=Notes, effects=effects)
        run = await harness.start(strategy, GO | {kit.field: {}})
        if how == "resolve":
            await run.wait()
            await run.resolve(done=True)
        if how != "reconcile that notes it":
            assert "was resolved or reconciled before" in (await run.wait()).reason
            await run.rollback("tools", set={"progress.unrecorded": [], f"{kit.field}.paid": True})
        assert ((await run.wait()).status, paid) == ("completed", [500])

    async def test_a_prompt_that_has_been_sent_cannot_be_set(self, kit, harness):
        kit.script(PAY, WAIT)
        run, _ = await waiting(harness, kit.desk(paying([]), wait, effects=undoing(wait)))
        verdict = await run.rollback("model", set={"prompt": "Other."})
        assert not verdict.accepted and "go back to step 0" in verdict.reason
        assert (await run.rollback(0, set={"prompt": "Other."})).accepted
        await run.wait()
        assert "Other." in str(kit.server.requests[-1].body)


def taking(change: Any, read: Any, context: Any) -> Any:
    """A `refund` that makes a change to the run's data."""

    def refund(ctx: context, cents: int) -> None:
        change(read(ctx))

    return refund


class Alike(Removal, Kept, Defaults, Factories, Changes):
    """All of the above."""
