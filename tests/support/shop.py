"""A strategy with an approval, an effect, a message and a map, in two versions."""

from pydantic import BaseModel

from perdure import END, START, Strategy


class Order(BaseModel):
    cents: int = 100
    notes: list[str] = []
    bulk: str = ""


class Note(BaseModel):
    text: str


def shop(name, world, *, version=1, expires=None):
    strategy = Strategy(name, Order, version=version)
    review = strategy.approval(
        "review" if version == 1 else "sign_off",
        question="Pay?",
        show=["cents"],
        editable=["cents"],
        expires=expires,
    )
    item = Strategy("item", Note)
    item.chain(START, item.node(name="shout")(lambda note: setattr(note, "text", "!")), END)
    each = strategy.map(
        "each",
        item,
        over=lambda order: [Note(text=text) for text in order.notes],
        into=lambda order, notes: order.notes.extend(note.text for note in notes),
        concurrency=1,
    )

    @strategy.receive(Note)
    def listen(order, note):
        order.notes.append(note.text)

    @strategy.effect(undo=lambda order: world.append(-order.cents))
    def pay(order):
        world.append(order.cents)
        if order.cents == 13:
            raise OSError("the line went dead")

    strategy.chain(START, review, pay, listen, each, END)
    if version == 2:
        strategy.migration(from_version=1, nodes={"review": "sign_off"})
    return strategy
