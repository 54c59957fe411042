"""The routes for causes, usage, many runs, prompts and replay. The model is a stand-in."""

from collections import Counter

import perdure
from perdure.standin import Raw, StandIn
from perdure.testing import replay
from tests.api.callers import bearer
from tests.on_call.orders import desk
from tests.support.waiting import eventually


async def test_an_incident_is_handled_through_the_routes(serve, client, name, monkeypatch):
    order, called = desk(name=name), Counter()
    api, ids = await serve(desk("rounding", name, called)), [f"{name}-{n}" for n in range(3)]
    with StandIn(lambda request: Raw("{}", status=401)) as model:
        for variable, value in model.env.items():
            monkeypatch.setenv(variable, value)
        async with perdure.Worker(client, [order]):
            for number, id in enumerate(ids):
                given = {"number": number, "lines": [{"sku": "desk", "count": 3}]}
                body = {"strategy": name, "input": given, "id": id, "labels": {"t": name}}
                assert (await api.post("/api/runs", json=body)).status_code == 201
                await client.run(id).wait()

            async def grouped():
                causes = (await api.get("/api/causes", params={"label": f"t={name}"})).json()
                return [each for each in causes["causes"] if each["runs"] == 3]

            [cause] = await eventually(grouped)
            listed = await api.get("/api/runs", params={"cause": cause["id"], "label": "order=1"})
            assert [run["id"] for run in listed.json()["items"]] == [ids[1]]
            prompt = (await api.get(f"/api/runs/{ids[0]}/prompt")).json()
            assert (prompt["matches"], prompt["instructions"]) == (True, "Name the category.")
            model.script, group = lambda request: "furniture", {"all": True, "cause": cause["id"]}
            assert (await api.post("/api/resume", json={})).status_code == 422
            first = (await api.post("/api/resume", json=group | {"limit": 2})).json()
            second = (await api.post("/api/resume", json=group)).json()
            assert first["remaining"] == ids[2:]
            taken = [r["id"] for r in first["runs"] + second["runs"] if r["outcome"] == "accepted"]
            assert taken == ids
            assert [(await client.run(id).wait()).status for id in ids] == ["waiting"] * 3
        asked = len(model.requests)
        report = (await api.post("/api/replay", json={"strategy": name, "ids": ids})).json()
        assert {(run["verdict"], run["node"]) for run in report["runs"]} == {("differs", "add_up")}
        recording = (await api.get(f"/api/runs/{ids[0]}/recording")).json()
        assert (await replay(order, recording)).verdict == "same"
        assert (len(model.requests), called) == (asked, {})

    async def counted():
        usage = await api.get("/api/usage", params={"strategy": name, "by": "version"})
        return [(g["name"], g["usage"]["requests"]) for g in usage.json()["groups"]]

    async def all_counted():
        return await counted() == [(f"{name} 1", 6)]

    await eventually(all_counted)
    canceled = await api.post("/api/cancel", json={"all": True, "strategy": name, "dry_run": True})
    assert [run["outcome"] for run in canceled.json()["runs"]] == ["accepted"] * 3


async def test_only_an_operator_may_steer_replay_or_read_a_prompt(serve):
    api, viewer = await serve(), bearer("vera")
    for path in ("resume", "pause", "cancel"):
        assert (
            await api.post(f"/api/{path}", json={"all": True}, headers=viewer)
        ).status_code == 403
    assert (
        await api.post("/api/replay", json={"strategy": "s"}, headers=viewer)
    ).status_code == 403
    for path in ("prompt", "recording"):
        assert (await api.get(f"/api/runs/r/{path}", headers=viewer)).status_code == 403
    assert "has no code of 's'" in (await api.post("/api/replay", json={"strategy": "s"})).text
