"""Run another framework's graph or agent, unchanged, as an ordinary `Strategy`.

Each function needs the extra of its framework, and is loaded when it is first used.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perdure.adapters.langgraph.strategy import from_langgraph
    from perdure.adapters.openai_agents.strategy import from_openai_agents
    from perdure.adapters.pydantic_ai.strategy import from_pydantic_ai

__all__ = ["from_langgraph", "from_openai_agents", "from_pydantic_ai"]

_PACKAGES = {
    "from_langgraph": "langgraph",
    "from_openai_agents": "agents",
    "from_pydantic_ai": "pydantic_ai",
}

if not TYPE_CHECKING:  # Otherwise a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _PACKAGES:
            raise AttributeError(f"module 'perdure.adapters' has no attribute '{name}'")
        adapter = name.removeprefix("from_")
        if find_spec(_PACKAGES[name]) is None:
            extra = adapter.replace("_", "-")
            raise ImportError(
                f"{name} needs the `{extra}` extra. Run `pip install 'perdure[{extra}]'`."
            )
        return getattr(import_module(f"perdure.adapters.{adapter}.strategy"), name)

    def __dir__() -> list[str]:
        return list(__all__)
