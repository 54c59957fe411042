"""Defines the state of an agent's run: its input, its messages, and where it stands."""

from itertools import takewhile
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, create_model
from pydantic_ai.messages import ModelMessage

from perdure.adapters import unrecorded
from perdure.adapters.calls import AdaptedCall
from perdure.adapters.pydantic_ai import stored
from perdure.adapters.pydantic_ai.stored import StoredMessage, StoredPrompt, StoredUsage
from perdure.adapters.state_model import AgentModel
from perdure_strategies.agents.defaults import Filled


class Queued(BaseModel):
    """Messages that were given to `ctx.enqueue`, and have yet to reach the model."""

    messages: list[StoredMessage]
    priority: str
    placement: str


class Outcome(BaseModel):
    """What the framework made of one call."""

    request: StoredMessage
    """Holds the parts that tell the model."""
    usage: StoredUsage = {}
    queued: list[Queued] = []


class ReplyCall(BaseModel):
    """A call of a tool in the model's last reply. Calls of output tools are not among them."""

    id: str
    tool: str
    arguments: dict[str, Any] = {}
    filled: Filled | None = None
    alone: bool = False
    """It may not overlap another call."""
    is_over: bool = False
    edited: bool = False
    outcome: Outcome | None = None
    """A call that was declined has only `error`. One that was resolved or reconciled, `result`."""
    error: str | None = None
    result: Any = None


class Progress(BaseModel):
    """What the framework keeps in memory between the steps of a run, and the calls in hand."""

    format: Literal[1] = 1
    """The version of the stored form."""
    run_id: str | None = None
    """The framework's own. None until the first step is over."""
    first_new_message: int = 0
    first_tools: list[str] | None = None
    """The model is told of any tool that appears after these."""
    step: int = 0
    tool_retries: dict[str, int] = {}
    output_retries: int = 0
    usage: StoredUsage = {}
    queued: list[Queued] = []
    calls: list[ReplyCall] = []
    unrecorded: list[str] = []
    """A digest of each call that was done, but whose changes to the deps are not known."""
    finished: bool = False

    def next_calls(self) -> list[ReplyCall]:
        """The open calls that may run together now."""
        waiting = [call for call in self.calls if not call.is_over]
        return list(takewhile(lambda call: not call.alone, waiting)) or waiting[:1]


class AgentState(BaseModel):
    """`state_class` types `output`, and adds `deps` if those can be JSON."""

    __perdure_model__: ClassVar[AgentModel]

    prompt: StoredPrompt
    history: list[StoredMessage] = []
    """The messages of earlier runs. The first step moves them into `messages`."""
    output: Any = None
    messages: list[StoredMessage] = []
    progress: Progress = Progress()

    def all_messages(self) -> list[ModelMessage]:
        """The conversation, in the framework's own classes."""
        return stored.load([*self.history, *self.messages])

    def _verify(self) -> None:
        """For `check`, which runs under the release of the framework that is to be deployed."""
        self.all_messages()


def state_class(output: Any, deps: Any) -> type[AgentState]:
    fields: dict[str, Any] = {"output": (output | None, None)}
    if deps is not None:
        fields["deps"] = (deps | None, None)
    cls = create_model("AgentState", __base__=AgentState, **fields)
    cls.__perdure_model__ = AgentModel(cls, "messages")
    return cls


def open_calls(state: AgentState) -> list[AdaptedCall]:
    """They carry no id. A model that is asked again gives new ids, and a rollback's kept outcome
    must still find its call."""
    return [
        AdaptedCall.of(call.tool, call.arguments, "").model_copy(update={"filled": call.filled})
        for call in state.progress.next_calls()
    ]


def close_calls(state: AgentState, finished: list[AdaptedCall]) -> None:
    for call, ended in zip(state.progress.next_calls(), finished, strict=True):
        call.is_over, call.edited, call.arguments = True, ended.was_edited, ended.arguments
        if ended.native is None:
            call.error, call.result = ended.why_not_run, ended.result
            if call.alone and getattr(state, "deps", None) is not None:
                unrecorded.note(ended, state.progress.unrecorded, "deps")
        else:
            call.outcome = Outcome.model_validate(ended.native)
