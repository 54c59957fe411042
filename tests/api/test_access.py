import re
import time

import httpx
import pytest

from perdure.api import oidc
from perdure.api.settings import Settings
from perdure_protocol.errors import InvalidValue
from tests.api import shop
from tests.api.callers import TOKENS, bearer, secret
from tests.api.issuer import new_key

OPEN = {
    "GET /healthz",
    "GET /readyz",
    "GET /api/sign-in",
    "POST /api/sign-in",
    "GET /.well-known/agent-card.json",
    "GET /a2a/{strategy}/.well-known/agent-card.json",
}


def role_of(route):
    """The rule that the docs state. A2A's methods have a test of their own."""
    if route.endswith(("/approve", "/reject")):
        return "approve"
    if route == "POST /api/events":
        return "publish"
    if route.endswith(("/export", "/recording", "/prompt")):
        return "operate"
    reads = route.endswith("/search") or route.startswith("GET")
    return "view" if reads or "/a2a/" in route else "operate"


async def test_each_route_refuses_no_credential_and_too_weak_a_role(serve, issuer):
    api = await serve(shop.refund, **issuer.env)
    paths = api.app.openapi()["paths"]
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert routes > OPEN and len(routes - OPEN) > 20
    holders = {"view": bearer("vera"), "approve": bearer("ada"), "operate": bearer("otto")}
    holders["publish"] = bearer("hook")
    also = {"approve": "view", "operate": "view publish"}
    async with httpx.AsyncClient(base_url=api.url) as http:

        async def status(route, headers):
            method, path = re.sub(r"{\w+}", "decode", route).split()
            body = {} if method == "POST" else None
            return (await http.request(method, path, headers=headers, json=body)).status_code

        for route in OPEN:
            assert await status(route, {}) not in (401, 403), route
        for route in routes - OPEN:
            assert await status(route, {}) == 401, route
            assert await status(route, bearer("nobody")) == 401, route
            assert await status(route, issuer.bearer(roles=["approve"])) == 403, route
            for role, headers in holders.items():
                allowed = role_of(route) in (role, *also.get(role, "").split())
                assert (await status(route, headers) != 403) == allowed, (route, role)
        assert await status("GET /api/not-a-route", {}) == 401


async def test_who_decided_comes_from_the_credential(api, world):
    run, request = await world.park()
    path = f"/api/runs/{run.id}/approve"
    claimed = await api.post(path, json={"request": request, "by": "bob"}, headers=bearer("ada"))
    assert claimed.status_code == 422 and "body.by" in claimed.json()["detail"]
    assert (await api.post(path, json={"request": request}, headers=bearer("ada"))).is_success
    assert [line.by for line in await run.log() if line.kind == "decision"] == ["ada"]


async def test_a_form_cannot_approve_whatever_it_carries(api, world):
    run, request = await world.park()
    url, token = f"{api.url}/api/runs/{run.id}/approve", secret("ada")
    text = {"Content-Type": "text/plain", "Origin": "http://127.0.0.1:1"}
    body = f'{{"request": "{request}"}}'
    async with httpx.AsyncClient(cookies={"token": token}) as http:
        attempts = [
            await http.post(url, data={"request": request, "token": token}),
            await http.post(url, params={"access_token": token}, content=body, headers=text),
            await http.post(url, content=body, headers=text | bearer("ada")),
            await http.options(url, headers=text | {"Access-Control-Request-Method": "POST"}),
        ]
    assert [each.status_code for each in attempts] == [401, 401, 415, 401]
    assert not any("access-control-allow-origin" in each.headers for each in attempts)
    assert [each.id for each in (await run.status()).approvals] == [request]


async def test_a_jwt_counts_only_if_the_issuer_made_it_for_us(serve, issuer):
    api = await serve(**issuer.env)
    me = await api.get("/api/me", headers=issuer.bearer())
    assert (me.json()["name"], me.json()["roles"]) == ("carol", ["view", "approve"])
    for claims in [
        {"aud": "another"},
        {"iss": f"{issuer.url}/another"},
        {"exp": time.time() - 120},
        {"exp": None},
        {"nbf": time.time() + 300},
        {"sub": None},
        {"key": new_key()},
        {"key_id": "unknown"},
        {"algorithm": "none"},
        {"algorithm": "HS256", "key": "k" * 32},
    ]:
        refused = await api.get("/api/me", headers=issuer.bearer(**claims))
        assert refused.status_code == 401, claims
    assert (await api.get("/api/me", headers={"Authorization": "Bearer a.b.c"})).status_code == 401


async def test_claims_can_be_chosen_and_an_unverified_email_is_no_name(serve, issuer):
    chosen = {"PERDURE_OIDC_NAME_CLAIM": "email", "PERDURE_OIDC_ROLES_CLAIM": "realm.roles"}
    api = await serve(**issuer.env, **chosen)
    claims = {"email": "carol@example.com", "realm": {"roles": ["perdure:operate"]}}
    me = (await api.get("/api/me", headers=issuer.bearer(**claims))).json()
    assert (me["name"], me["roles"]) == ("carol@example.com", ["view", "operate"])
    unverified = issuer.bearer(**claims, email_verified="false")
    assert (await api.get("/api/me", headers=unverified)).status_code == 401


async def test_keys_follow_a_rotation_and_outlast_an_outage(serve, issuer, monkeypatch):
    api = await serve(**issuer.env)

    async def status(**claims):
        return (await api.get("/api/me", headers=issuer.bearer(**claims))).status_code

    monkeypatch.setattr(oidc, "REFETCH_SECONDS", 0)
    issuer.down = True
    assert await status() == 503
    issuer.down = False
    assert await status() == 200
    retired, issuer.key, issuer.key_id = issuer.key, new_key(), "second"
    assert [await status(), await status(key=retired, key_id="first")] == [200, 401]
    monkeypatch.setattr(oidc, "KEYS_LAST_SECONDS", 0)
    issuer.down = True
    assert await status() == 200

    monkeypatch.setattr(oidc, "REFETCH_SECONDS", 3_600)
    issuer.down, before = False, issuer.key_requests
    assert {await status(key_id=f"made-up-{n}") for n in range(5)} == {401}
    assert issuer.key_requests == before


async def test_each_caller_has_a_rate_of_their_own(serve):
    api = await serve(PERDURE_API_RATE="2")
    for headers, usual in ((bearer("nobody"), 401), (bearer("ada"), 200), (bearer("bob"), 200)):
        answers = [await api.get("/api/me", headers=headers) for _ in range(3)]
        assert [each.status_code for each in answers] == [usual, usual, 429]
        assert 0 < int(answers[-1].headers["Retry-After"]) <= 30
    assert (await api.get("/healthz")).status_code == 200


async def test_a_body_that_is_too_large_or_not_json_is_refused(serve):
    api = await serve(PERDURE_API_BODY_BYTES="2000")

    async def chunks():
        for _ in range(30):
            yield b" " * 100

    for content, status in [
        (b" " * 2001, 413),
        (chunks(), 413),
        (b'{"input": NaN}', 400),
        (b'{"id": "\\ud800"}', 400),
        (b"[" * 900 + b"]" * 900, 400),
        (b"\xff", 400),
    ]:
        headers = {"Content-Type": "application/json"}
        assert (await api.post("/api/runs", content=content, headers=headers)).status_code == status


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("PERDURE_API_TOKENS", "hunter2-hunter2-hunter2", "name:role:secret"),
        ("PERDURE_API_TOKENS", "ada:hunter2-hunter2-hunter2:view", "unknown role"),
        ("PERDURE_API_TOKENS", "ada:view:hunter2", "at least 16"),
        ("PERDURE_API_TOKENS", f"a:view:{'hunter2' * 3},b:view:{'hunter2' * 3}", "an earlier one"),
        ("PERDURE_OIDC_ISSUER", "https://id.example", "both"),
        ("PERDURE_OIDC_AUDIENSE", "perdure", "no setting"),
        ("PERDURE_API_RATE", "-1", "above zero"),
        ("PERDURE_TEMPORAL_UI", "javascript:void(0)", "http://"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_echoed(name, value, complaint):
    with pytest.raises(InvalidValue, match=complaint) as raised:
        Settings.from_env({name: value})
    assert "hunter2" not in str(raised.value)


def test_an_issuer_must_be_https_unless_it_is_on_loopback():
    env = {"PERDURE_OIDC_ISSUER": "http://id.example", "PERDURE_OIDC_AUDIENCE": "perdure"}
    with pytest.raises(InvalidValue, match="https"):
        Settings.from_env(env)


async def test_with_no_credential_set_the_command_makes_one_and_stays_on_loopback(
    project, spawn_api
):
    process, told = await spawn_api(env={"PERDURE_API_TOKENS": ""})
    assert told["url"].startswith("http://127.0.0.1:")
    assert told["sign_in"] == f"{told['url']}/#token={told['token']}"
    async with httpx.AsyncClient(base_url=told["url"]) as http:
        assert (await http.get("/healthz")).json() == (await http.get("/readyz")).json()
        assert (await http.get("/api/runs")).status_code == 401
        me = await http.get("/api/me", headers={"Authorization": f"Bearer {told['token']}"})
        assert me.json()["roles"] == ["view", "approve", "operate"]
    second = await project.perdure("api", "--port", told["url"].rpartition(":")[2], env=TOKENS)
    assert second.code == 1 and "--port" in second.err and "Traceback" not in second.err
    assert await process.stop() == 0
