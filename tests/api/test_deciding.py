"""The routes that search requests, give forms, and follow commands."""

import pytest

import perdure
from perdure_protocol import limits
from tests.api.callers import bearer
from tests.console import office
from tests.support.waiting import eventually


async def parked(client, strategy, numbers, **given):
    runs = [await client.start(strategy, {"number": number, **given}) for number in numbers]
    for run in runs:
        await run.wait()
    return runs


async def found(api, count, name="root", **parameters):
    """The questions of all pages, once the list has caught up."""

    async def all_pages():
        items, cursor = [], ""
        while cursor is not None:
            asked = parameters | {"limit": 2, "cursor": cursor}
            page = (
                await api.get("/api/approvals/search", params=asked, headers=bearer(name))
            ).json()
            items, cursor = items + page["items"], page["next"]
        return len(items) == page["total"] == count and [[each["question"] for each in items]]

    return (await eventually(all_pages))[0]


@pytest.mark.parametrize("summarized", [True, False])
async def test_a_search_pages_through_all_that_match(serve, client, name, monkeypatch, summarized):
    if not summarized:  # As in format 1, or with very many requests in one run.
        monkeypatch.setattr(limits, "SUMMARY_APPROVALS", 0)
    strategy, api = office.invoices(name, quorum=2, approvers=["ada", "bob"]), await serve()
    async with perdure.Worker(client, [strategy]):
        runs = await parked(client, strategy, range(4), lines=[{"sku": "Çay", "price": 1}])
        await parked(client, strategy, [4])
        await runs[0].approve(by="ada")
        await runs[0].wait()
        oldest_first = await found(api, 5, strategy=name, order="deadline")
        assert await found(api, 5, strategy=name, order="newest") == oldest_first[::-1]
        assert "Pay invoice 4?" not in await found(api, 4, q=f"çAY {name}")
        assert "Pay invoice 0?" not in await found(api, 4, "ada", strategy=name, mine=True)
        assert await found(api, 0, "otto", strategy=name, mine=True) == []
    wrong = await api.get("/api/approvals/search", params={"q": "x", "cursor": "nonsense"})
    assert wrong.status_code == 422


async def test_a_form_has_the_schema_and_the_value_of_each_editable_field(serve, client, name):
    strategy, api = office.invoices(name), await serve()
    async with perdure.Worker(client, [strategy]):
        [run] = await parked(client, strategy, [1])
    [request], path = (await run.status()).approvals, f"/api/runs/{run.id}/forms"
    form = (await api.get(f"{path}/edit", params={"request": request.id})).json()
    assert form["value"] == {"cents": 100, "lines": [], "due": None, "address.city": "Leeds"}
    assert form["json_schema"]["properties"]["address.city"]["type"] == "string"
    assert (await api.get(f"{path}/rollback?step=0")).json()["value"]["number"] == 1
    for wrong in ("edit?request=gone", "resolve?attempt=gone", "rollback?step=99"):
        assert (await api.get(f"{path}/{wrong}")).status_code == 422

    async def by_a_recent_run():
        return (await api.get(f"/api/strategies/{name}/forms/start")).json().get("json_schema")

    assert (await eventually(by_a_recent_run))["required"] == ["number"]
    assert (await api.get("/api/strategies/none-such/forms/start")).status_code == 422


async def test_a_pending_command_is_followed_at_its_location(serve, client, project):
    strategy, api = office.invoices(project.name), await serve()
    async with perdure.Worker(client, [strategy]):
        [run] = await parked(client, strategy, [1])
    [request], path = (await run.status()).approvals, f"/api/runs/{run.id}"
    body = {"request": request.id, "edit": {"cents": 9_000}}
    sent = await api.post(f"{path}/approve", json=body)
    place = sent.headers["Location"]
    assert (sent.status_code, (await api.get(place)).json()["outcome"]) == (202, "pending")
    async with perdure.Worker(client, [strategy]):
        await run.wait()
    assert "over the limit" in (await api.get(place)).json()["reason"]
    fate = (await api.get(f"{path}/approvals/{request.id}")).json()
    assert (fate["outcome"], [each["by"] for each in fate["refused"]]) == ("open", ["root"])
    assert (await api.get(f"{path}/verdicts/none-such")).status_code == 404


async def test_a_cancel_does_not_bury_a_doubt_that_its_sender_never_saw(serve, client, name, bank):
    strategy, api = office.invoices(name), await serve()
    bank.fail("pay")
    async with perdure.Worker(client, [strategy]):
        [run] = await parked(client, strategy, [1])
        path, key = f"/api/runs/{run.id}", {"Idempotency-Key": "once"}

        async def cancel(seen):
            return (
                await api.post(f"{path}/cancel", json={"preview": seen}, headers=key)
            ).status_code

        before = (await api.get(f"{path}/cancel")).json()["token"]
        await run.approve()
        await run.wait()
        now = (await api.get(f"{path}/cancel")).json()["token"]
        assert [await cancel(seen) for seen in (before, now, now)] == [409, 200, 200]
        assert (await run.wait()).status == "canceled"


async def test_a_stale_command_lifts_no_later_pause_and_drops_no_undo(serve, client, name, bank):
    strategy, api = office.invoices(name), await serve()
    async with perdure.Worker(client, [strategy]):
        [run] = await parked(client, strategy, [1])
        path = f"/api/runs/{run.id}"
        await run.pause(by="otto")
        seen = {"seen": (await api.get(f"{path}/overview")).json()["seen"]}
        await run.resume()
        await run.wait()
        await run.pause(by="security")
        await run.wait()
        assert (await api.post(f"{path}/resume", json=seen)).status_code == 409
        await run.resume()
        seen = {"preview": (await api.get(f"{path}/cancel")).json()["token"]}
        await run.approve()
        await run.result()
        bank.hold("reverse")
        await run.rollback("review")
        assert (await api.post(f"{path}/cancel", json=seen)).status_code == 409
        assert (await api.get(f"{path}/cancel")).json()["undoing"]
        bank.release("reverse")
        assert (await run.wait()).status == "waiting"
