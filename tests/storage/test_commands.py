"""The real command, and a real worker that is killed."""

import json

import pytest

from perdure_store import Keyring
from tests.storage.support import until
from tests.support.waiting import eventually

APP = """
    import os
    from pydantic import BaseModel
    from perdure import END, START, Concept, Strategy
    from tests.support import bank

    class Note(BaseModel):
        pass

    talk = Strategy(os.environ["STRATEGY"], Note)

    @talk.node
    def speak(state, ctx):
        ctx.emit(f"Try {ctx.attempt}\\x1b[2J\\nfor {ctx.subject}")
        ctx.memory.remember(Concept("likes", str), f"tea {ctx.attempt}")
        bank.call("speak")

    talk.chain(START, speak, END)
"""


@pytest.mark.slow
async def test_watch_memory_gc_and_erase_follow_a_run_through_a_crash(project, client, bank):
    bank.hold("speak")
    worker = await project.worker(project.write("app.py", APP))
    who = f"ann-{project.name}"
    run_id = (await project.perdure("start", project.name, "--subject", who)).out.strip()
    watch = project.spawn("watch", run_id)
    await eventually(lambda: "Try 1" in watch.output, timeout=90)
    worker.kill()
    refused = await project.perdure("erase", run_id)
    assert (refused.code, "--yes" in refused.err) == (1, True)
    bank.release("speak")
    await project.worker("app.py")
    assert await watch.exited() == 0
    before, _, after = watch.output.partition("ignore its output")
    assert f"| Try 1\\x1b[2J\n      | for {who}" in before
    assert "Try 1" not in after
    assert after.count("| Try") == 1
    assert after.endswith("is completed.\n")
    await until(client.run(run_id), "completed")

    lines = (await project.perdure("watch", run_id, "--json")).out.splitlines()
    kinds = [json.loads(line)["type"] for line in lines]
    assert [kind for kind in kinds if kind != "log"] == ["text", "reset", "text", "status"]
    [fact] = (await project.perdure("memory", "--json")).json
    assert (fact["subject"], fact["run"]) == (who, run_id)
    assert (await project.perdure("gc", "--dry-run", "--json")).json["released"] == []
    forgotten = await project.perdure("memory", "forget", fact["id"])
    assert forgotten.out == "Forgot 1 fact.\n"
    erased = await project.perdure("erase", "--subject", who, "--json")
    assert erased.json == {"runs": [run_id], "ended": [], "facts": 0}


async def test_keygen_prints_a_key_under_the_given_id(project):
    assert Keyring.parse((await project.perdure("keygen", "--id", "first")).out).ids == ("first",)


async def test_a_command_that_deletes_must_be_told_exactly_what(project):
    for arguments in (["erase"], ["memory", "forget"], ["gc", "--older-than", "7"]):
        assert (await project.perdure(*arguments)).code == 2
