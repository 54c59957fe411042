"""A planner: it plans, has an agent carry out one task, assesses, and goes on or plans anew.

START -> plan -> work -> assess -> END
                  ^        |
                  +--------+
"""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import END, START
from perdure_strategies.agents import replies
from perdure_strategies.agents.agent import Agent, OutOfTurns
from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.models import ModelRequest
from perdure_strategies.agents.shortening import as_line
from perdure_strategies.agents.toolbox import generated_graph
from perdure_strategies.context import Context
from perdure_strategies.graph.builder import Graph

DEFAULT_MAX_TASKS = 25

_PLAN = "Break the goal into as few tasks as it needs, to be done in order. Say each in a sentence."
_CUT_SHORT = "A new message interrupted this task. So far:"
_ASSESS = (
    'Assess the work. Choose "continue" to go on with the remaining tasks, "replan" to replace '
    'them with new `tasks`, or "finish" with the final `answer` if the goal is met or out of reach.'
)


class FinishedTask(BaseModel):
    __perdure__ = "FinishedTask"

    task: str
    result: str


class Plan(BaseModel):
    """A planner's progress. Give the state a field of this type."""

    __perdure__ = "Plan"

    done: list[FinishedTask] = []
    todo: list[str] = []
    """The first is the task in hand."""
    messages: list[Message] = []
    """The conversation about the task in hand."""
    answer: str | None = None


class _Tasks(BaseModel):
    tasks: list[str] = Field(min_length=1)


class _Assessment(BaseModel):
    action: Literal["continue", "replan", "finish"]
    tasks: list[str] = []
    answer: str = ""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not {"continue": True, "replan": self.tasks, "finish": self.answer}[self.action]:
            raise ValueError('"replan" needs `tasks`, and "finish" needs `answer`')
        return self


@dataclass(kw_only=True)
class Planner:
    name: str
    goal: replies.Text[Any]
    plan: replies.StateField
    max_tasks: int
    worker: Agent
    stream: bool = False
    """Its own requests are not streamed."""

    def __post_init__(self) -> None:
        if self.max_tasks < 1:
            raise InvalidValue("max_tasks must be 1 or more")

    def graph(self, state: type[BaseModel]) -> Graph[Any, Any]:
        graph = generated_graph("planner", state)
        graph._conversation = self
        graph.node(name="plan", metered=True, **self.worker.model.options)(self._make_plan)
        graph._built_in(self.plan.path)
        graph.subgraph("work", self.worker.graph(state))
        graph.node(name="assess", metered=True, **self.worker.model.options)(self._assess)
        graph.chain(START, "plan", "work", "assess", END)
        graph.edge("assess", "work", when=lambda s: self.plan.get(s).todo)
        return graph

    def has_finished(self, state: BaseModel) -> bool:
        return True  # It has no handoff to lose.

    def break_off(self, state: BaseModel, node: str, shown: str) -> None:
        """Records the open task, so that the next plan knows what has been done."""
        plan: Plan = self.plan.get(state)
        if plan.todo and node != "plan":
            so_far = "\n".join(map(as_line, plan.messages[1:])) or "Nothing was done."
            plan.done.append(FinishedTask(task=plan.todo[0], result=f"{_CUT_SHORT}\n{so_far}"))
            plan.todo, plan.messages = [], []

    async def _make_plan(self, state: BaseModel, ctx: Context[Any]) -> None:
        done = self.plan.get(state).done
        plan = Plan(done=done if done and done[-1].result.startswith(_CUT_SHORT) else [])
        plan.todo = (
            await self._decide(state, ctx, plan, _PLAN, replies.Form("plan", _Tasks))
        ).tasks
        self._brief_worker(state, plan)
        self.plan.set(state, plan)

    async def _assess(self, state: BaseModel, ctx: Context[Any]) -> None:
        plan: Plan = self.plan.get(state)
        plan.done.append(FinishedTask(task=plan.todo.pop(0), result=plan.messages[-1].text))
        verdict = await self._decide(
            state, ctx, plan, _ASSESS, replies.Form("assessment", _Assessment)
        )
        if verdict.action == "finish":
            plan.todo, plan.messages, plan.answer = [], [], verdict.answer
            return
        if verdict.action == "replan":
            plan.todo = verdict.tasks
        if not plan.todo:
            raise replies.BadAnswer('No tasks remain, so choose "replan" or "finish".')
        if len(plan.done) >= self.max_tasks:
            raise OutOfTurns(
                f"Planner '{self.name}' has not finished in {self.max_tasks} tasks. Raise its "
                "max_tasks and redeploy, or roll the run back."
            )
        self._brief_worker(state, plan)

    async def _decide(
        self, state: BaseModel, ctx: Context[Any], plan: Plan, duty: str, form: replies.Form
    ) -> Any:
        toolbox = self.worker.toolbox
        schemas = await toolbox.schemas(ctx, toolbox.on_offer(state))
        tools = [f"- {tool.name}: {tool.description}" for tool in schemas]
        system = replies.instructed(
            replies.written(self.worker.instructions, state),
            duty,
            _section("The tasks will be done with these tools", tools),
            form.instructions,
        )
        remaining = _section("Remaining tasks", [f"- {task}" for task in plan.todo])
        question = Message.user(self._progress(state, plan, remaining))
        return await replies.ask_once(
            ctx, ModelRequest(self.worker.model(state), [*system, question]), form
        )

    def _brief_worker(self, state: BaseModel, plan: Plan) -> None:
        task = f"Do only this task now, and report its result: {plan.todo[0]}"
        plan.messages = [Message.user(self._progress(state, plan, task))]

    def _progress(self, state: BaseModel, plan: Plan, ending: str) -> str:
        done = _section("Finished tasks", [f"- {t.task}\n  Result: {t.result}" for t in plan.done])
        return "\n\n".join(
            filter(None, [f"Goal: {replies.written(self.goal, state)}", done, ending])
        )


def _section(title: str, lines: list[str]) -> str:
    return "\n".join([f"{title}:", *lines]) if lines else ""
