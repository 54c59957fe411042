"""The A2A client in docs/api.md runs as it is printed, but for its address."""

from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT

import perdure
from tests.api import shop
from tests.api.callers import secret
from tests.support.manual import python_of


async def test_the_pages_client_gets_an_answer(project, spawn_api, client, tmp_path, capsys):
    target = tmp_path / "chat.py"
    target.write_text(f"from tests.api.shop import chats\nchat = chats({project.name!r})")
    _, told = await spawn_api(f"{target}:chat")
    [code] = python_of("docs/api.md")
    printed_address = "http://127.0.0.1:8000/a2a/chat"
    assert printed_address in code
    code = code.replace(printed_address, told["agents"][0])
    page = {"token": secret("root")}
    async with perdure.Worker(client, [shop.chats(project.name)]):
        await eval(compile(code, "api.md", "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT), page)
    await page["http"].aclose()
    assert "You said: Hello" in capsys.readouterr().out
