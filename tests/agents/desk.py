"""A conversation with a desk that refunds, for the tests of interrupts."""

from pydantic import BaseModel

from perdure import END, START, Message, Plan, Strategy, tool
from perdure.standin import calls
from perdure_strategies.agents.calls import INTERRUPTED

NOT_RUN = f"Error: {INTERRUPTED}"


class Desk(BaseModel):
    messages: list[Message] = []
    reply: str = ""
    notes: list[str] = []
    plan: Plan = Plan()


class Turn(BaseModel):
    text: str


class Paid(BaseModel):
    cents: int


REFUND, STOP = Turn(text="Refund A1."), Turn(text="No wait!")


def listening(name="desk"):
    strategy = Strategy(name, Desk)

    @strategy.receive(Turn, timeout=10**6)
    def listen(state: Desk, turn: Turn) -> None:
        state.messages.append(Message.user(turn.text))

    strategy.edge(START, listen)
    strategy.edge(listen, END, on="expired")
    return strategy


def desk(*tools, name="desk", **options):
    """What follows the agent acts on its answer, so it must not run without one."""
    strategy = listening(name)

    @strategy.node
    def file(state: Desk) -> None:
        state.notes.append(state.reply)

    support = strategy.agent("support", model="m", tools=tools, output="reply", **options)
    strategy.chain("listen", support, file, "listen")
    return strategy


def script(*wanted):
    def model(request):
        if request.messages[-1]["content"] == REFUND.text:
            return calls(*((name, {}) for name in wanted))
        return "Done." if request.results else "Stopped."

    return model


def effect(name, done, **options):
    return tool.effect(lambda: done.append(name), name=name, **options)


def said(state):
    return [message.text for message in state.messages if not message.tool_calls]
