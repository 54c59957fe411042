"""A strategy that asks a model and then pays, for real workers. The release can run it too."""

import os

from pydantic import BaseModel

from perdure import END, START, Strategy


class Question(BaseModel):
    number: int
    answer: str = ""


asker = Strategy(os.environ["STRATEGY"], Question)
ask = asker.llm("ask", model="m", prompt=lambda s: f"Order {s.number}?", output="answer", retries=0)


@asker.effect
def pay(state):
    from bank import call

    call("pay", number=state.number)


asker.chain(START, ask, pay, END)
