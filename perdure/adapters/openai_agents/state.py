"""Defines what a run stores.

None of the SDK's classes is in it. The conversation is a list of items as the Responses API writes
them, which is how the SDK itself takes input for every model.
"""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, TypeAlias

from pydantic import BaseModel, create_model

from perdure.adapters.calls import AdaptedCall
from perdure.adapters.openai_agents.shapes import readable_shape, shape_of
from perdure.adapters.state_model import AgentModel

Item: TypeAlias = dict[str, Any]


class Progress(BaseModel):
    """What the SDK's runner would hold in its local variables."""

    __perdure__ = "OpenAIAgentsProgress"

    format: Literal[1] = 1
    shapes: list[str] = []
    """Those of the run's items. A later SDK must be able to read each."""
    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    given: int = 0
    """How many of the items are input. The agents wrote the rest."""
    reply_at: int = 0
    """Where among the items the last reply begins."""
    calls: list[AdaptedCall] = []
    """Those of the last reply. One has ended once it has `native`, which the model is to read."""
    one_by_one: bool = False
    """The calls share a context, so each must see what the one before it changed."""
    seen: dict[str, str] = {}
    """A digest of each call so far, by its id."""
    used_tools: bool = False
    """The current agent has called a tool, so its `tool_choice` no longer holds."""
    others_used_tools: list[str] = []
    unrecorded: list[str] = []
    """A digest of each call that was done, but whose changes to the context are not known."""
    finished: bool = False

    @property
    def due(self) -> list[AdaptedCall]:
        """The calls to run next. A handoff waits for all the others."""
        left = [call for call in self.calls if call.native is None]
        tools = [call for call in left if not call.hands_off]
        return (tools[:1] if self.one_by_one else tools) or left

    @property
    def handoff(self) -> AdaptedCall | None:
        return next((call for call in self.calls if call.hands_off), None)


class AgentRun(BaseModel):
    """`state_class` gives the fields that are `Any` here the types of one strategy."""

    __perdure_model__: ClassVar[AgentModel]

    prompt: str | list[Item]
    history: list[Item] = []
    """The items of an earlier run, which go before the prompt."""
    context: Any = None
    agent: Any = None
    """The name of the agent whose turn it is, and in the end of the one that answered."""
    next_agent: Any = None
    """The agent that a handoff has led to, until its first reply."""
    output: Any = None
    items: list[Item] = []
    """The conversation, as the next request would send it."""
    progress: Progress = Progress()

    def add(self, items: Iterable[Item]) -> None:
        for item in items:
            self.items.append(item)
            if (shape := shape_of(item)) and shape not in self.progress.shapes:
                self.progress.shapes.append(shape)


def state_class(names: list[str], output: Any, context: tuple[Any, Any]) -> type[AgentRun]:
    """`names` begins with the first agent. A run whose agent is not among them does not load."""
    agent: Any = Literal.__getitem__(tuple(sorted(names)))
    shapes: Any = list.__class_getitem__(readable_shape())
    progress = create_model("Progress", __base__=Progress, shapes=(shapes, []))
    cls = create_model(
        "AgentRun",
        __base__=AgentRun,
        context=context,
        agent=(agent, names[0]),
        next_agent=(agent | None, None),
        output=(output, None),
        progress=(progress, progress()),
    )
    cls.__perdure_model__ = AgentModel(cls, "items")
    return cls
