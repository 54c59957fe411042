"""Two versions of a strategy that between them use every kind of node and record."""

from pydantic import BaseModel

from perdure import END, START, Strategy


class Line(BaseModel):
    text: str


class Before(BaseModel):
    dollars: int = 0
    notes: list[str] = []


class After(BaseModel):
    cents: int = 0
    notes: list[str] = []


def story(version):
    state, amount, gate = (
        (Before, "dollars", "approve") if version == 1 else (After, "cents", "review")
    )
    strategy = Strategy("story", state, version=version)

    @strategy.node(backoff=0.01)
    def flaky(state, ctx):
        if ctx.attempt == 1:
            raise ConnectionError("not yet")
        state.notes.append("a large value " * 1_000)
        ctx.checkpoint("fetched")

    for name in ("left", "right", "check"):
        if name != "check" or version > 1:
            strategy.node(name=name)(lambda state, name=name: state.notes.append(name))

    shout = Strategy("shout", Line)
    shout.node(name="upper", local=True)(lambda line: setattr(line, "text", line.text.upper()))
    shout.chain(START, "upper", END)
    each = strategy.map(
        "each",
        shout,
        over=lambda state: [Line(text="a"), Line(text="b")],
        into=lambda state, lines: state.notes.extend(line.text for line in lines),
    )

    @strategy.receive(Line)
    def hear(state, line):
        state.notes.append(line.text)

    @strategy.effect(idempotent=True, undo=lambda state: None)
    def pay(state):
        state.notes.append(f"paid {getattr(state, amount)}")

    @strategy.effect
    def email(state, ctx):
        if ctx.attempt == 1:
            raise ConnectionError("no answer")

    first = [
        flaky,
        strategy.parallel("both", "left", "right"),
        each,
        strategy.sleep("nap", 0.01),
        hear,
    ]
    options = {"show": [amount], "editable": [amount], "expires": 86_400 * 36_000}
    review = strategy.approval(gate, question="Pay?", **options)
    strategy.chain(START, *first, *(["check"] if version > 1 else []), review, pay, email, END)
    if version > 1:

        @strategy.migration(from_version=1, nodes={"approve": "review"}, catch_up=["check"])
        def to_cents(old):
            return {"cents": old["dollars"] * 100, "notes": old["notes"]}

    return strategy
