"""What `perdure doctor` learns of a model from each API's stand-in."""

from datetime import date

import pytest

from perdure.cli import doctor_models
from tests.agents.serving import APIS


async def findings(*models):
    return [(each.result, each.detail) for each in await doctor_models.examine(models)][1:]


@pytest.mark.parametrize("api", APIS)
async def test_the_doctor_tells_known_models_from_unknown_ones(serve, api, monkeypatch):
    provider = serve(api, "", models=["known"])
    monkeypatch.setenv("WRONG_KEY", "sk-wrong-0123456789")
    known, unknown, locked = await findings(
        provider.model("known", fallback=provider.model("typo")),
        provider.model("known", api_key_env="WRONG_KEY"),
    )
    assert known[0] == "ok" and unknown[0] != "ok" and "Unknown at" in unknown[1]
    assert locked[0] == "failed" and "Set WRONG_KEY" in locked[1]
    assert not provider.requests, "it spends no tokens"


@pytest.mark.parametrize("api", ["responses", "anthropic"])
async def test_the_doctor_gives_a_shutdown_date(serve, api):
    days = (date(2999, 3, 1), date(2020, 3, 1))
    soon, past = await findings(*(serve(api, "", shutdown=day).model() for day in days))
    assert soon == ("warning", "Its shutdown date is 2999-03-01. Move to a current model.")
    # Anthropic serves a model past its date, until it says that the model is retired.
    assert past[0] == ("warning" if api == "anthropic" else "failed") and "2020-03-01" in past[1]


async def test_the_doctor_gives_a_date_that_only_googles_docs_have(serve):
    [(result, detail)] = await findings(serve("google", "").model("gemini-2.5-pro"))
    assert result == "warning" and "2026-12-01" in detail
