"""A conversation that can last for months. Between messages it holds no worker.

perdure worker examples/chat.py &
perdure start chat --input '{}' --id ada
perdure send ada '{"text": "Hello"}'
perdure watch ada
"""

import os
from datetime import timedelta

from pydantic import BaseModel

from perdure import END, START, Message, Strategy, Summary
from perdure.demo import CURRENT_MODEL


class Chat(BaseModel):
    messages: list[Message] = []


class UserTurn(BaseModel):
    text: str


chat = Strategy("chat", Chat)


@chat.receive(UserTurn, timeout=timedelta(days=90))
def listen(state: Chat, turn: UserTurn) -> None:
    state.messages.append(Message.user(turn.text))


answer = chat.agent(
    "answer",
    model=os.environ.get("MODEL", CURRENT_MODEL),
    instructions="You are a helpful assistant.",
    history=Summary(messages=20, tokens=8_000),
    stream=True,
)
chat.chain(START, listen, answer, listen)
chat.edge(listen, END, when=lambda state: state.messages[-1].text == "/bye")
chat.edge(listen, END, on="expired")
