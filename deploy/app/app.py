"""What the image serves. Replace it with your own strategies, or import them here."""

import logging

from pydantic import BaseModel

from perdure import END, START, Context, Strategy

logger = logging.getLogger("app")
logger.setLevel(logging.INFO)


class Expense(BaseModel):
    amount_cents: int
    receipt: str | None = None


expense = Strategy("expense", Expense)
review = expense.approval("review", question="Pay this expense?", show=["amount_cents"])


@expense.effect(idempotent=True)
def pay(state: Expense, ctx: Context) -> None:
    logger.info("Paying, with key %s", ctx.key)
    state.receipt = ctx.key


expense.chain(START, review, pay, END)
