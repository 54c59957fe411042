"""Defines `Strategy`: a `Graph` with built-in blocks for agents, planners and memory."""

from collections.abc import Callable, Mapping
from typing import ParamSpec, Unpack

from perdure_protocol.errors import InvalidValue
from perdure_strategies.agents.agent import DEFAULT_CONCURRENCY, DEFAULT_MAX_TURNS, Agent
from perdure_strategies.agents.local_tools import StrategyTool
from perdure_strategies.agents.memory_nodes import Concepts, extracting, loading
from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.model_choice import Chooser, ModelChoice
from perdure_strategies.agents.models import Model, ModelRequest
from perdure_strategies.agents.planner import DEFAULT_MAX_TASKS, Plan, Planner
from perdure_strategies.agents.replies import Form, StateField, Text, ask_once, instructed, written
from perdure_strategies.agents.shortening import Summary, Window
from perdure_strategies.agents.toolbox import Handoffs, Offer, Toolbox, Tools
from perdure_strategies.agents.tools import EffectOptions, Tool
from perdure_strategies.context import Context
from perdure_strategies.graph.builder import D, Graph, S
from perdure_strategies.graph.nodes import Edge, Node
from perdure_strategies.graph.signatures import TryOptions, WorkOptions

P = ParamSpec("P")


class Strategy(Graph[S, D]):
    """An agent's strategy: nodes and edges over a state of type S, with dependencies of type D."""

    def agent(
        self,
        name: str,
        *,
        model: ModelChoice[S],
        instructions: Text[S] | None = None,
        tools: Tools = (),
        offer: Offer[S] | None = None,
        handoffs: Handoffs | None = None,
        messages: str = "messages",
        output: str | None = None,
        max_turns: int = DEFAULT_MAX_TURNS,
        history: Window | Summary | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        stream: bool = False,
        **options: Unpack[WorkOptions],
    ) -> Node:
        """Asks the model and runs the tools that it calls, until it answers without a call.

        Args:
            instructions: Sent with each request, and stored only with `record_prompts`.
            offer: Names the tools for each request. A call of any other does not run.
            handoffs: Nodes that the model may go to, each with what it is for. Each is an edge,
                which it takes by calling `to_NAME`.
            messages: The state's `list[Message]` field, which the agent reads and adds to.
            output: A field for the final answer. Unless its type is `str`, the model is asked
                for JSON of that type, and told what is wrong until it fits.
            max_turns: The most requests for one answer. After that the run blocks.
            history: How to keep the messages short. By default all are kept.
            concurrency: How many of one turn's calls may be open at once.
            stream: Whether to emit the model's text as it is written.
            options: For each model request. A tool has its own. `queue` is the model's by default.
        """
        try:
            agent = Agent(
                name=name,
                model=self._chooser(model, options, history),
                instructions=instructions,
                toolbox=Toolbox(tools, self.state, self._deps, handoffs=handoffs, offer=offer),
                messages=StateField(self.state, messages),
                output=StateField(self.state, output) if output else None,
                max_turns=max_turns,
                history=history,
                concurrency=concurrency,
                stream=stream,
            )
        except InvalidValue as problem:
            return self._faulty(name, problem, handoffs)
        node = self.subgraph(name, agent.graph(self.state))
        # These are added first, so they are tried before the conditions of the user's own edges.
        self._edges[:0] = [Edge(node, to, when, handoff=True) for to, when in agent.exits()]
        return node

    def llm(
        self,
        name: str,
        *,
        model: ModelChoice[S],
        prompt: Text[S],
        output: str,
        instructions: Text[S] | None = None,
        stream: bool = False,
        **options: Unpack[WorkOptions],
    ) -> Node:
        """Makes one request, and puts the answer in the field `output`, as that field's type.

        An answer that does not fit uses up a retry, in which the model is told what was wrong.
        """
        try:
            field, chosen = StateField(self.state, output), self._chooser(model, options)
        except InvalidValue as problem:
            return self._faulty(name, problem)
        form = Form.of(field)

        async def request(state: S, ctx: Context[D]) -> None:
            system = instructed(written(instructions, state), form.instructions)
            asked = ModelRequest(chosen(state), [*system, Message.user(written(prompt, state))])
            field.set(state, await ask_once(ctx, asked, form, stream))

        self.node(name=name, metered=True, **chosen.options)(request)
        return self._built_in(field.path)

    def planner(
        self,
        name: str,
        *,
        model: ModelChoice[S],
        goal: Text[S],
        instructions: Text[S] | None = None,
        tools: Tools = (),
        offer: Offer[S] | None = None,
        plan: str = "plan",
        max_tasks: int = DEFAULT_MAX_TASKS,
        max_turns: int = DEFAULT_MAX_TURNS,
        history: Window | Summary | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        stream: bool = False,
        **options: Unpack[WorkOptions],
    ) -> Node:
        """Plans tasks for a goal, has an agent do each, and after each goes on, replans or ends.

        `plan` is the state's `Plan` field, which holds the progress and in the end the answer.
        `max_tasks` bounds the tasks done. The rest is as in `agent`, for each task.
        """
        try:
            field = StateField(self.state, plan)
            if field.type is not Plan:
                raise InvalidValue(f"'{plan}' must be declared as `{field.name}: Plan = Plan()`")
            worker = Agent(
                name=f"{name}/work",
                model=self._chooser(model, options, history),
                instructions=instructions,
                toolbox=Toolbox(tools, self.state, self._deps, offer=offer),
                messages=StateField(self.state, f"{plan}.messages"),
                output=None,
                max_turns=max_turns,
                history=history,
                concurrency=concurrency,
                stream=stream,
            )
            planner = Planner(name=name, goal=goal, plan=field, max_tasks=max_tasks, worker=worker)
        except InvalidValue as problem:
            return self._faulty(name, problem)
        return self.subgraph(name, planner.graph(self.state))

    def remember(
        self,
        name: str,
        *,
        model: ModelChoice[S],
        concepts: Concepts,
        source: Text[S],
        instructions: Text[S] | None = None,
        **options: Unpack[WorkOptions],
    ) -> Node:
        """Has the model pick facts of these concepts out of `source`, and keeps them in memory."""
        try:
            chosen = self._chooser(model, options)
            body = extracting(concepts, chosen, source, instructions)
        except InvalidValue as problem:
            return self._faulty(name, problem)
        self.node(name=name, metered=True, **chosen.options)(body)
        return self._built_in()

    def recall(
        self, name: str, *, concepts: Concepts, into: str, **options: Unpack[TryOptions]
    ) -> Node:
        """Writes what memory holds of these concepts into a `str` field, for use in a prompt."""
        try:
            body = loading(concepts, StateField(self.state, into))
        except InvalidValue as problem:
            return self._faulty(name, problem)
        self.node(name=name, **options)(body)
        return self._built_in()

    def as_tool(
        self, *, output: Callable[[S], object], name: str | None = None, ends: bool = False
    ) -> Callable[[Callable[P, S]], Tool[P, S]]:
        """Makes this strategy a tool of another's agent, inside the same run.

        It decorates a function from the tool's arguments to this strategy's first state. `output`
        makes the tool's result from the last. `ends` is as for `@tool`.
        """
        options = EffectOptions(name=name or "", ends=ends)
        return lambda function: StrategyTool(function, options, self, output)

    def _chooser(
        self, model: ModelChoice[S], options: WorkOptions, history: object = None
    ) -> Chooser:
        choose = Chooser(model, options)
        given = (model, history.model if isinstance(history, Summary) else None)
        self._models += [Model.of(each) for each in given if isinstance(each, Model | str)]
        return choose

    def _faulty(self, name: str, problem: InvalidValue, handoffs: object = None) -> Node:
        """Stands in for a faulty block, so its problem is reported once, with the rest."""
        self._problems.append(f"in '{name}', {problem}")
        for target in handoffs if isinstance(handoffs, Mapping) else ():
            self.edge(name, target, when=bool)
        return self.sleep(name, 0)
