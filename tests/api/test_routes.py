import asyncio
import base64
import json
import time
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import pytest
from google.protobuf.json_format import MessageToDict

import perdure
from perdure.api import backend
from perdure_store import Keyring
from perdure_workflows.runs import listing
from perdure_workflows.runs.reading import Reader
from perdure_workflows.temporal.binary import find_temporal
from tests.api import shop
from tests.api.callers import bearer
from tests.support.waiting import eventually


async def walk(servers, path, **parameters):
    """Every page, each asked of another server than the one before."""
    found = []
    while not found or parameters["cursor"]:
        response = await servers[len(found) % len(servers)].get(path, params=parameters)
        found.append(response.raise_for_status().json()["items"])
        parameters["cursor"] = response.json()["next"]
    return found


async def listed(api, **parameters):
    found = await walk([api], "/api/runs", limit=1, **parameters)
    return [(run["id"], run["status"]) for page in found for run in page]


async def until_listed(api, expected, **parameters):
    async def matches():
        return await listed(api, **parameters) == expected

    await eventually(matches)


async def events(response):
    event = {}
    async for line in response.aiter_lines():
        name, _, value = line.partition(": ")
        event[name] = value
        if not line:
            if "data" in event:
                yield json.loads(event["data"]) | {"sse_id": event.get("id")}
            event = {}


async def test_a_start_is_idempotent_and_checks_its_input(api, world):
    body = {"strategy": world.refund.name, "input": {"order_id": "A1"}}
    key = {"Idempotency-Key": "k"}
    first, again = [await api.post("/api/runs", json=body, headers=key) for _ in range(2)]
    assert first.status_code == 201 and first.json()["id"] == again.json()["id"]
    assert (await api.get(first.headers["Location"])).json()["id"] == first.json()["id"]
    others = await api.post("/api/runs", json=body, headers=key | bearer("otto"))
    assert others.json()["id"] != first.json()["id"]
    changed = await api.post("/api/runs", json=body | {"input": {"order_id": "B"}}, headers=key)
    assert changed.status_code == 409
    invalid = await api.post("/api/runs", json=body | {"input": {}})
    assert invalid.status_code == 422 and "order_id" in invalid.json()["detail"]


async def test_a_run_is_started_about_a_subject(api, world, client):
    body = {"strategy": world.refund.name, "input": {"order_id": "A1"}, "subject": "ada"}
    run_id = (await api.post("/api/runs", json=body)).raise_for_status().json()["id"]
    assert (await client.run(run_id)._reader().view()).run.subject == "ada"
    for subject, code in {"ada": 201, "bob": 409, "": 422, "a\nb": 422}.items():
        again = await api.post("/api/runs", json=body | {"id": run_id, "subject": subject})
        assert again.status_code == code


async def test_a_preview_of_a_rollback_checks_what_would_be_set(api, world):
    run, _ = await world.park()
    codes = {'{"amount_cents": 7}': 200, '{"amount_cents": "ten"}': 422, "[]": 422, "{": 422}
    for changes, code in codes.items():
        answer = await api.get(f"/api/runs/{run.id}/rollback", params={"to": 1, "set": changes})
        assert answer.status_code == code, answer.text


async def test_of_two_approvers_one_wins_and_the_other_is_told_who(api, world, bank):
    run, request = await world.park()

    def approve(name):
        headers = bearer(name) | {"Idempotency-Key": "the same for both"}
        return api.post(f"/api/runs/{run.id}/approve", json={"request": request}, headers=headers)

    names = ("ada", "bob")
    answers = dict(zip(names, await asyncio.gather(*map(approve, names)), strict=True))
    winner, loser = sorted(answers, key=lambda name: answers[name].status_code)
    assert (answers[winner].status_code, answers[loser].status_code) == (200, 409)
    assert answers[loser].json()["decided_by"] == winner
    await run.result()
    assert (await approve(winner)).status_code == 200
    assert bank.names() == ["pay", "email"]


async def test_an_edit_with_no_worker_is_pending_and_a_bad_one_is_refused(serve, client, project):
    refund, api = shop.refunds(project.name), await serve()
    async with perdure.Worker(client, [refund]):
        run = await client.start(refund, {"order_id": "A1"})
        request = (await run.wait()).approvals[0].id

    async def edit(**fields):
        body = {"request": request, "edit": fields}
        return (await api.post(f"/api/runs/{run.id}/approve", json=body)).status_code

    assert [await edit(amount_cents="ten"), await edit(note="x")] == [409, 409]
    assert await edit(amount_cents=10) == 202

    async def inbox():
        return (await api.get("/api/approvals", params={"strategy": refund.name})).json()["items"]

    [listed] = await eventually(inbox)
    assert [(d["by"], d["edit"]) for d in listed["pending"]] == [("root", {"amount_cents": 10})]


async def test_a_rollback_and_a_resolve_count_once_and_for_what_was_seen(api, world, bank):
    run, request = await world.park()
    bank.fail("email", times=2)
    await run.approve(request)
    await run.wait()
    path = f"/api/runs/{run.id}"
    [doubt] = (await api.get(path)).json()["unresolved"]
    assert (await api.get(f"{path}/overview")).json()["unresolved"] == ["email"]
    for code in (200, 409):
        body = {"done": False, "attempt": doubt["attempt"]}
        assert (await api.post(f"{path}/resolve", json=body)).status_code == code
        await run.wait()

    order = {"to": "review", "repeat": ["email"]}
    plan = (await api.get(f"{path}/rollback", params=order)).json()
    assert [each["key"] for each in plan["in_doubt"]] == [doubt["key"]]
    for key, code in (("a", 200), ("a", 200), ("b", 409)):
        body, headers = order | {"preview": plan["token"]}, {"Idempotency-Key": key}
        assert (await api.post(f"{path}/rollback", json=body, headers=headers)).status_code == code
        await run.wait()
    assert [len(bank.calls(name)) for name in ("email", "reverse")] == [2, 1]

    for name in ("pause", "resume", "pause"):
        assert (await api.post(f"{path}/{name}", headers={"Idempotency-Key": "k"})).is_success
    assert (await run.wait()).status == "waiting"


async def test_pages_are_whole_on_any_server_and_read_only_their_own_runs(
    api, serve, world, monkeypatch
):
    name = world.refund.name
    ids = [(await world.park())[0].id for _ in range(5)][::-1]
    await until_listed(api, [(id, "waiting") for id in ids], strategy=name, status="waiting")
    servers = [api, await serve()]
    runs = await walk(servers, "/api/runs", strategy=name, limit=2)
    assert [[run["id"] for run in page] for page in runs] == [ids[:2], ids[2:4], ids[4:]]
    inbox = await walk(servers, "/api/approvals", strategy=name, limit=2)
    assert [request["run"] for page in inbox for request in page] == ids

    read, original = set(), Reader.view
    monkeypatch.setattr(Reader, "view", lambda r: read.add(r._run_id) or original(r))
    first = (await api.get("/api/approvals", params={"strategy": name, "limit": 2})).json()
    assert (read, first["total"]) == (set(ids[:2]), 5)
    assert (await api.get("/api/runs", params={"cursor": first["next"][:-4]})).status_code == 422
    versions = (await api.get("/api/versions")).json()["items"]
    assert {"strategy": name, "version": 1, "runs": {"waiting": 5}} in versions


@pytest.mark.parametrize("indexed", [True, False])
async def test_filters_list_a_reopened_run_once(api, world, monkeypatch, indexed):
    async def has_search_attributes(temporal):
        return indexed

    monkeypatch.setattr(listing, "has_search_attributes", has_search_attributes)
    name = world.refund.name
    runs = [(await world.park(f"{name}'s {n}"))[0] for n in range(2)]
    for run in runs:
        await run.reject()
        await run.wait()
    await runs[0].rollback("review")
    reopened, rejected = (runs[0].id, "waiting"), (runs[1].id, "rejected")
    await until_listed(api, [reopened, rejected], strategy=name)
    assert await listed(api, strategy=name, status="rejected") == [rejected]
    assert await listed(api, prefix=runs[0].id, version=1) == [reopened]
    assert await listed(api, strategy=name, version=2) == []


async def test_a_run_under_another_key_is_named_and_hides_no_other(
    api, world, temporal, monkeypatch
):
    plain, _ = await world.park()
    monkeypatch.setenv("PERDURE_KEYS", Keyring.generate())
    keyed, refund = await perdure.connect(temporal.address), shop.refunds(f"{plain.id}-sealed")
    async with perdure.Worker(keyed, [refund]):
        encrypted = await keyed.start(refund, {"order_id": "A1"}, id=refund.name)
        await encrypted.wait()
    await until_listed(api, [(encrypted.id, "waiting"), (plain.id, "waiting")], prefix=plain.id)
    inbox = (await api.get("/api/approvals", params={"limit": 2})).json()
    assert [request["run"] for request in inbox["items"]] == [plain.id]
    assert "PERDURE_KEYS" in inbox["unreadable"][encrypted.id]
    await keyed.temporal.get_workflow_handle(encrypted.id).terminate()


async def test_odd_ids_and_values_come_through(api, world):
    run, _ = await world.park(f"{world.refund.name}/log?%2F#é", order_id="unscored")
    path = f"/api/runs/{quote(run.id, safe='')}"
    assert (await api.get(path)).json()["id"] == run.id
    for part in ("state", "overview", "log?changes=true"):
        response = await api.get(f"{path}/{part}")
        assert '"NaN"' in response.text
        json.loads(response.text, parse_constant=pytest.fail)
    missing = await api.get("/api/runs/missing/events")
    assert missing.status_code == 404 and "no run 'missing'" in missing.json()["detail"]


async def test_a_rollback_is_previewed_and_then_leaves_the_path(api, world, bank):
    run, request = await world.park()
    path = f"/api/runs/{run.id}"

    async def marks():
        graph = (await api.get(f"{path}/overview")).json()["graph"]
        taken = [f"{e['source']}>{e['target']}" for e in graph["edges"] if e["taken"]]
        return taken, [node["name"] for node in graph["nodes"] if node["active"]]

    await run.approve(request)
    await run.result()
    whole = ["START>lookup", "lookup>review", "review>pay", "pay>email", "email>END"]
    assert await marks() == (whole, [])
    plan = (await api.get(f"{path}/rollback", params={"to": "review"})).json()
    assert [[e["node"] for e in plan[key]] for key in ("undo", "undecided")] == [["pay"], ["email"]]
    assert (await api.post(f"{path}/rollback", json={"to": "review"})).status_code == 409
    assert (await api.post(f"{path}/rollback", json={"to": 1, "keep": ["email"]})).is_success
    await run.wait()
    assert await marks() == (whole[:2], ["review"])
    assert bank.names() == ["pay", "email", "reverse"]
    ledger = (await api.get(f"{path}/effects")).json()
    assert {e["node"]: e["status"] for e in ledger} == {"pay": "undone", "email": "kept"}

    log = [line.summary for line in await run.log()]
    for order, expected in (("oldest", log), ("newest", log[::-1])):
        paged = await walk([api], f"{path}/log", limit=4, order=order)
        assert [line["summary"] for page in paged for line in page] == expected


async def test_an_operator_steers_a_run(api, world):
    run, _ = await world.park()
    path = f"/api/runs/{run.id}"
    fork = await api.post(f"{path}/fork", json={"to": 1, "id": f"{run.id}-fork"})
    assert (await world.client.run(fork.json()["id"]).wait()).status == "paused"
    assert "schema_version" in (await api.get(f"{path}/export")).json()
    assert (await api.post(f"{path}/budget", json={"tokens": 5})).is_success
    assert (await api.get(f"{path}/overview")).json()["budget"]["tokens"] == 5
    for command, status in (("pause", "paused"), ("resume", "waiting"), ("cancel", "canceled")):
        assert (await api.post(f"{path}/{command}", headers=bearer("otto"))).is_success
        assert (await run.wait()).status == status
    assert (await run.status()).reason == "Canceled by otto."


async def test_events_bring_live_text_and_go_on_from_the_last_id(api, world, bank):
    run = await world.client.start(world.chat, {})
    path, seen = f"/api/runs/{run.id}", []
    bank.hold("think")
    async with api.stream("GET", f"{path}/events") as response:
        message = {"text": "hi\n\ndata: {}"}
        await api.post(f"{path}/send", json={"message": message, "interrupt": True})
        assert "message queued, to interrupt" in [entry.summary for entry in await run.log()]
        async for event in events(response):
            seen.append(event)
            if event.get("text") == "You said: ":  # It came while the node was still at work.
                bank.release("think")
            if event["type"] == "log" and event["entry"]["node"] == "answer":
                await run.cancel()
    assert "".join(event.get("text", "") for event in seen) == "You said: hi\n\ndata: {}"
    assert seen[-1]["status"]["status"] == "canceled"
    last = [event["sse_id"] for event in seen if event["sse_id"]][-1]
    async with api.stream("GET", f"{path}/events", headers={"Last-Event-ID": last}) as response:
        again = [event["entry"] async for event in events(response) if event["type"] == "log"]
    assert again == [e["entry"] for e in seen if e["type"] == "log" and e["entry"]["step"] == 2]


async def test_a_callers_streams_are_counted_until_they_close(serve, world):
    api = await serve(PERDURE_API_STREAMS="1")
    path = f"/api/runs/{(await world.park())[0].id}/events"

    async def opens():
        async with api.stream("GET", path) as response:
            return response.status_code == 200

    async with api.stream("GET", path):
        assert not await opens()
    await eventually(opens)


async def test_a_stream_ends_when_its_token_expires(serve, world, issuer, monkeypatch):
    api, (run, _) = await serve(**issuer.env), await world.park()
    # Only the stream's clock is past the expiry, so the token is accepted however slow the call.
    expiry = time.time() + 7_200
    monkeypatch.setattr(backend, "time", SimpleNamespace(time=lambda: expiry + 60))
    response = await api.get(f"/api/runs/{run.id}/events", headers=issuer.bearer(exp=expiry))
    assert response.status_code == 200


async def test_the_codec_opens_an_encrypted_run_for_temporals_ui(serve, temporal, monkeypatch):
    monkeypatch.setenv("PERDURE_KEYS", Keyring.generate())
    client = await perdure.connect(temporal.address)
    api = await serve(client=client, PERDURE_TEMPORAL_UI=temporal.ui_url)
    run = await client.start("sealed", {"card": "4242"})
    [started, *_] = (await client.temporal.get_workflow_handle(run.id).fetch_history()).events
    encrypted = MessageToDict(started.workflow_execution_started_event_attributes.input)

    def first(payloads):
        return base64.b64decode(payloads["payloads"][0]["data"])

    opened = await api.post("/codec/decode", json=encrypted, headers={"Origin": temporal.ui_url})
    assert b'"4242"' in first(opened.json()) and b'"4242"' not in first(encrypted)
    assert opened.headers["Access-Control-Allow-Origin"] == temporal.ui_url
    assert b'"4242"' not in first((await api.post("/codec/encode", json=opened.json())).json())
    encrypted["payloads"][0]["data"] = base64.b64encode(first(encrypted)[:-1]).decode()
    assert (await api.post("/codec/decode", json=encrypted)).status_code == 422

    show = await asyncio.create_subprocess_exec(
        *(find_temporal(), "workflow", "show", "--workflow-id", run.id, "--detailed"),
        *("--address", temporal.address, "--codec-endpoint", f"{api.url}/codec"),
        *("--codec-auth", bearer("otto")["Authorization"]),
        stdout=asyncio.subprocess.PIPE,
    )
    assert b"card: 4242" in (await show.communicate())[0]

    async def preflight(path, origin):
        asks = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        asks["Access-Control-Request-Headers"] = "authorization,content-type,x-namespace"
        async with httpx.AsyncClient() as http:
            return (await http.options(api.url + path, headers=asks)).is_success

    assert await preflight("/codec/decode", temporal.ui_url)
    assert not await preflight("/codec/decode", "http://127.0.0.1:1")
    assert not await preflight("/api/runs", temporal.ui_url)
    await client.temporal.get_workflow_handle(run.id).terminate()
