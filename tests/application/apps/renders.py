"""Strategies with work on a named queue. As a worker's target, it reads its options from the
environment."""

import os

from pydantic import BaseModel

from perdure import END, START, Queue, Strategy
from tests.support import bank


class Film(BaseModel):
    notes: list[str] = []


def film(name, act, *, queue="gpu", version=1, asks=False, **options):
    """cut -> render -> [review ->] publish. `act` does a named deed, and only render is queued."""
    strategy = Strategy(name, Film, version=version)

    def deed(what):
        def do(state):
            act(what)
            state.notes.append(f"{what} {version}")

        return do

    cut = strategy.effect(name="cut", undo=lambda state: act("uncut"))(deed("cut"))
    options = {"undo": lambda state: act("unrender"), "queue": queue, **options}
    render = strategy.effect(name="render", **options)(deed("render"))
    review = [strategy.approval("review", question="?")] if asks else []
    publish = strategy.node(name="publish")(deed("publish"))
    strategy.chain(START, cut, render, *review, publish, END)
    return strategy


def at_the_bank(what):
    bank.call(what, by=os.environ.get("WHO"))


if NAME := os.environ.get("STRATEGY"):
    RATE = float(os.environ.get("RATE", 0)) or None
    QUEUE = os.environ.get("QUEUE", f"gpu-{NAME}")
    served = film(NAME, at_the_bank, queue=Queue(QUEUE, per_second=RATE) if QUEUE else None)
