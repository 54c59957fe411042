"""The flags that limit what a run may spend."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from perdure import Budget

Tokens = Annotated[int | None, typer.Option(min=0, metavar="N", help="A budget of tokens.")]
Cost = Annotated[float | None, typer.Option(min=0, metavar="X", help="A budget of cost.")]
Requests = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="A budget of model requests.")
]
Seconds = Annotated[
    float | None, typer.Option(min=0, metavar="S", help="A budget of time inside nodes.")
]


def budget_of(
    tokens: int | None, cost: float | None, requests: int | None, seconds: float | None
) -> "Budget | None":
    from perdure_protocol.usage import Budget

    if not all(math.isfinite(limit or 0) for limit in (cost, seconds)):
        raise typer.BadParameter("a budget must be a finite number.")
    budget = Budget(tokens=tokens, cost=cost, requests=requests, seconds=seconds)
    return budget if budget._limits() else None
