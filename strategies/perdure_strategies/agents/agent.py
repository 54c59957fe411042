"""An agent: a loop of model requests and tool calls over a list of messages in the state.

START -> [summarize ->] model -> END
             ^            |
             +-- tools <--+

`tools` also leads to END after a handoff, or after a tool whose result is the answer.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import BaseModel

from perdure_protocol.errors import InvalidValue, PermanentError
from perdure_protocol.manifest import END, START
from perdure_strategies.agents import models, replies, shortening
from perdure_strategies.agents.calls import INTERRUPTED, Call
from perdure_strategies.agents.handoffs import Handoff, last_turn, since_the_user
from perdure_strategies.agents.messages import Message, give_distinct_ids, result_of
from perdure_strategies.agents.model_choice import Chooser
from perdure_strategies.agents.reply_text import prose_in
from perdure_strategies.agents.signature import loaded_as
from perdure_strategies.agents.toolbox import Toolbox, generated_graph
from perdure_strategies.context import Context
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.nodes import Map, NodeRef

logger = logging.getLogger("perdure.agents")

DEFAULT_MAX_TURNS = 25
DEFAULT_CONCURRENCY = 16
CALLS_PER_TURN = 100

_AGAIN = " Answer again."
_CUT_OFF = "Your reply was cut off, so none of its calls ran. Make fewer or shorter calls."


class OutOfTurns(PermanentError):
    """An agent or a planner has reached `max_turns` or `max_tasks` without an answer."""


@dataclass(kw_only=True)
class Agent:
    name: str
    model: Chooser
    instructions: replies.Text[Any] | None
    toolbox: Toolbox
    messages: replies.StateField
    output: replies.StateField | None
    max_turns: int
    history: shortening.Window | shortening.Summary | None
    concurrency: int
    stream: bool

    def __post_init__(self) -> None:
        problems = list(self.toolbox.problems)
        if self.messages.type != list[Message]:
            problems.append(f"'{self.messages.name}' must be declared as list[Message]")
        if self.max_turns < 1:
            problems.append("max_turns must be 1 or more")
        if not isinstance(self.history, shortening.Window | shortening.Summary | None):
            problems.append("history must be a Window or a Summary, such as Window(messages=20)")
        conversation = [*self.messages._holders, self.messages.name][0]
        for tool in self.toolbox.local.values():
            if conversation in tool.writes:
                problems.append(
                    f"tool '{tool.name}' cannot write '{conversation}', which holds the "
                    "agent's conversation. Return what the model is to read"
                )
        if problems:
            raise InvalidValue("; ".join(problems))
        self._form = replies.Form.of(self.output) if self.output else None
        own = self.history.model if isinstance(self.history, shortening.Summary) else None
        self._summarizer = self.model.instead(own) if own else self.model

    def graph(self, state: type[BaseModel]) -> Graph[Any, Any]:
        graph = generated_graph("agent", state)
        graph._conversation = self
        graph.node(name="model", metered=True, **self.model.options)(self._take_turn)
        graph._built_in(*(field.path for field in (self.messages, self.output) if field))

        def lead_to_model(source: str) -> None:
            if isinstance(history := self.history, shortening.Summary):
                graph.edge(
                    source, "summarize", when=lambda s: shortening.is_due(history, self._all(s))
                )
            graph.edge(source, "model")

        lead_to_model(START)
        if isinstance(self.history, shortening.Summary):
            graph.node(name="summarize", metered=True, **self._summarizer.options)(self._summarize)
            graph.edge("summarize", "model")
        if self.toolbox:
            calls = graph.map(
                "tools",
                self.toolbox.graph(),
                over=self._open_calls,
                into=self._add_results,
                concurrency=self.concurrency,
            )
            assert isinstance(calls, Map)
            calls.of_calls = True
            graph.edge("model", "tools", when=lambda s: self._all(s)[-1].tool_calls)
            if self.toolbox.handoffs or any(tool.ends for tool in self.toolbox.local.values()):
                graph.edge("tools", END, when=self.has_finished)
            lead_to_model("tools")
        graph.edge("model", "model", when=lambda s: self._all(s)[-1].role != "assistant")
        graph.edge("model", END)
        return graph

    def has_finished(self, state: BaseModel) -> bool:
        turn = last_turn(self._all(state))
        handoffs = self.toolbox.handoffs.values()
        return not (turn and turn[0].tool_calls) or any(h.notes_in(turn) for h in handoffs)

    def break_off(self, state: BaseModel, node: str, shown: str) -> None:
        messages = self._all(state)
        if node == "tools":
            index = _caller(messages)
            calls = messages[index].tool_calls
            messages[index + 1 : index + 1] = [result_of(c, f"Error: {INTERRUPTED}") for c in calls]
        elif node == END:  # A handoff that has yet to be taken no longer will be.
            for handoff in self.toolbox.handoffs.values():
                for note in handoff.notes_in(last_turn(messages)):
                    note.content = f"Error: {INTERRUPTED}"
        elif shown.strip():
            messages.append(Message.assistant(shown))

    def exits(self) -> Iterator[tuple[NodeRef, Callable[[BaseModel], bool]]]:
        """Where each handoff leads, and the condition of its edge."""
        for handoff in self.toolbox.handoffs.values():
            yield handoff.target, partial(self._took, handoff)

    def _took(self, handoff: Handoff, state: BaseModel) -> bool:
        return bool(handoff.notes_in(last_turn(self._all(state))))

    def _all(self, state: BaseModel) -> list[Message]:
        messages: list[Message] = self.messages.get(state)
        return messages

    async def _take_turn(self, state: BaseModel, ctx: Context[Any]) -> None:
        messages = self._all(state)
        self._check_turns(messages, ctx.visit)
        if isinstance(self.history, shortening.Window):
            messages[:] = shortening.windowed(self.history, messages)
        reply = await self._ask(state, ctx)
        give_distinct_ids(reply.message, messages)
        messages.append(reply.message)

        if calls := reply.message.tool_calls:
            if objection := self._objection(reply):
                messages += [result_of(call, f"Error: {objection}") for call in calls]
        elif self.output and self._form:
            try:
                self.output.set(state, self._form.read(reply))
            except replies.BadAnswer as problem:
                messages.append(Message.user(f"{problem}{_AGAIN}"))

    def _check_turns(self, messages: list[Message], turn: int) -> None:
        mend = "Raise its max_turns and redeploy, or roll the run back."
        if turn > self.max_turns:
            told = messages[-1].text if messages else ""
            if told.startswith(replies.INVALID) or told.endswith(_CUT_OFF):
                told = told.removesuffix(_AGAIN)[:400]
                mend = f'Its model was last told: "{told}" Mend that cause first. {mend}'
            raise OutOfTurns(
                f"Agent '{self.name}' has not finished in {self.max_turns} turns. {mend}"
            )
        handoffs = self.toolbox.handoffs.values()
        if sum(len(h.notes_in(since_the_user(messages))) for h in handoffs) >= self.max_turns:
            raise OutOfTurns(
                f"Agent '{self.name}' has handed off {self.max_turns} times since the user last "
                f"spoke, and was handed back each time. {mend}"
            )

    async def _ask(self, state: BaseModel, ctx: Context[Any]) -> models.ModelReply:
        form = self._form
        system = replies.instructed(
            replies.written(self.instructions, state), form.instructions if form else ""
        )
        tools = await self.toolbox.schemas(ctx, self.toolbox.on_offer(state))
        request = models.ModelRequest(self.model(state), [], tools, form.schema if form else None)
        messages = shortening.with_every_result(self._all(state))
        if not (system or messages):
            raise PermanentError(
                f"Agent '{self.name}' has nothing to send: '{self.messages.name}' is empty and it "
                "has no instructions. Start the run with a message."
            )
        while True:
            try:
                return await replies.ask(
                    ctx, replace(request, messages=system + messages), self.stream
                )
            except models.ContextOverflow:
                # A history limit is only an estimate, and setting one allows dropping old messages.
                if not self.history or (fewer := shortening.halved(messages)) is None:
                    raise
                logger.warning("Agent '%s' overflowed; sending %d messages.", self.name, len(fewer))
                messages = fewer

    def _objection(self, reply: models.ModelReply) -> str | None:
        """The reason to run none of a reply's tool calls, if there is one."""
        if not self.toolbox:
            return "There are no tools. Answer without them."
        if reply.cut_off:
            return _CUT_OFF
        if len(reply.message.tool_calls) > CALLS_PER_TURN:
            return f"None of these calls ran. Make at most {CALLS_PER_TURN} at once."
        return None

    def _open_calls(self, state: BaseModel) -> list[Call]:
        messages = self._all(state)
        index = _caller(messages)
        later = messages[index:]
        del messages[index:]  # So that `offer` sees the state that it saw for the request.
        try:
            offered = self.toolbox.on_offer(state)
        finally:
            messages += later
        calls = [self.toolbox.open(call, state, offered) for call in later[0].tool_calls]
        if self.concurrency == 1:
            self.toolbox.put_off_stale(calls)
        return calls

    def _add_results(self, state: BaseModel, finished: list[Call]) -> None:
        messages = self._all(state)
        index = _caller(messages)
        messages[index + 1 : index + 1] = self.toolbox.results(messages[index].tool_calls, finished)
        if (answer := self.toolbox.last_word(finished)) and not answer.hands_off:
            messages.append(Message.assistant(answer.text))
            if self.output:
                self.output.set(state, _as_output(answer, self.output))

    async def _summarize(self, state: BaseModel, ctx: Context[Any]) -> None:
        assert isinstance(self.history, shortening.Summary)
        split = shortening.split_for(self.history, self._all(state))
        prompt = [Message.system(self.history.instructions), Message.user(split.transcript())]
        try:
            reply = await replies.ask(ctx, models.ModelRequest(self._summarizer(state), prompt))
        except models.ContextOverflow as overflow:
            raise models.ContextOverflow(
                f"{overflow} Or give its Summary such a `model`."
            ) from None
        if reply.cut_off:
            raise models.ModelFault(
                "The summary was cut off. Give the Summary a `model` with a higher limit on output "
                "tokens, or `instructions` that ask for less."
            )
        if not (summary := prose_in(reply.message.text)).strip():
            raise models.ModelFault("The model wrote an empty summary.")
        self.messages.set(state, split.summarized(summary))


def _as_output(call: Call, field: replies.StateField) -> Any:
    if field.type in (str, str | None):
        return call.text
    try:
        return loaded_as(field.type, call.result)
    except InvalidValue as error:
        raise InvalidValue(
            f"the result of tool '{call.tool}' ends the agent, and does not fit its output "
            f"'{field.name}': {error}"
        ) from None


def _caller(messages: list[Message]) -> int:
    """The index of the message with the open calls: the last, unless a migration added more."""
    for index in reversed(range(len(messages))):
        if messages[index].tool_calls:
            return index
    raise PermanentError("The message with the open tool calls is gone. Roll back to the model")
