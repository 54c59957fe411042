"""A user's file: it takes a message, replies, and asks for a number."""

import os

from pydantic import BaseModel

from perdure import END, START, Strategy


class Chat(BaseModel):
    lines: list[str] = []
    stars: int = 0


class Turn(BaseModel):
    text: str


chat = Strategy(os.environ["STRATEGY"], Chat)


@chat.receive(Turn)
def listen(state: Chat, message: Turn) -> None:
    state.lines.append(f"you said {message.text}")


rate = chat.approval("rate", question="How many stars?", answer=int, into="stars")

chat.chain(START, listen, listen)
chat.edge(listen, rate, when=lambda state: state.lines[-1].endswith("bye"))
chat.edge(rate, END)
