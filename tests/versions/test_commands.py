"""The commands, as real processes. The guide in docs/ runs here just as it is written."""

import re
import shlex

import pytest

from tests.conftest import ROOT

GUIDE = (ROOT / "docs" / "versions.md").read_text()


@pytest.mark.timeout(400)
@pytest.mark.slow
async def test_the_guide_runs_as_written_and_prints_what_it_shows(project, listed):
    def ours(text):
        """Each test has a strategy and a task queue of its own."""
        text = text.replace('Strategy("refund"', f'Strategy("{project.name}"')
        return text.replace("start refund ", f"start {project.name} ")

    file, worker, ran = project.folder / "refund.py", None, set()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", ours(GUIDE), re.DOTALL):
        if language == "python":
            before = file.read_text() if block.startswith("# refund.py, continued") else ""
            file.write_text(before + block)
            continue
        for example in re.split(r"^\$ perdure ", block, flags=re.MULTILINE)[1:]:
            line, *shown = example.splitlines()
            line, _, saved_to = line.partition(" > ")
            words = shlex.split(line)
            ran.add(words[0])
            if words[0] == "worker":
                if worker is not None:
                    worker.kill()
                worker = await project.worker(*words[1:-1])
                continue
            result = await project.perdure(*words)
            printed = (result.out + result.err).replace(project.name, "refund")
            assert result.code == ("would be blocked" in example), printed
            lines = iter(printed.splitlines())
            assert all(each in lines for each in shown), printed
            if saved_to:
                # As PowerShell's `>` would write it.
                (project.folder / saved_to).write_text(result.out, encoding="utf-16")
            if words[0] == "start":
                await listed(1)
    assert ran >= {"manifest", "check", "diff", "migrate", "versions"}


async def test_check_prints_its_json_and_exits_1_for_a_blocked_run(client, project, source, listed):
    await client.start(project.name, {"amount": 3}, id=f"{project.name}-1")
    await listed(1)
    result = await project.perdure("check", source('s = refund(1, "pay", Cents)'), "--json")
    [run] = result.json["runs"]
    assert (result.code, result.err) == (1, "1 run would be blocked.\n")
    assert (run["id"], run["verdict"]) == (f"{project.name}-1", "blocked")
    assert "has no field 'amount'" in run["reason"]


async def test_check_against_needs_no_server_and_strict_fails_on_a_warning(project, source):
    old, new = source('s = refund(1, "pay")'), source('s = refund(1, "pay email")')
    no_server = {"TEMPORAL_ADDRESS": ""}
    result = await project.perdure("check", new, "--against", old, "--strict", env=no_server)
    assert (result.code, "is still version 1" in result.out) == (1, True)
    assert not (project.folder / ".perdure").exists()

    result = await project.perdure("check", new, "--against", project.write("cut.json", '{"kind'))
    assert (result.code, result.err.startswith("cut.json is not valid JSON")) == (1, True)
