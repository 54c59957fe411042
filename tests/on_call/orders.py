"""An order desk, and each of the changes that a team might make to it."""

from collections import Counter
from datetime import timedelta

from pydantic import BaseModel

from perdure import END, START, Fail, Message, Model, Strategy, tool
from perdure.standin import calls


class Line(BaseModel):
    sku: str
    count: int
    cents: int = 0


class Order(BaseModel):
    number: int
    lines: list[Line]
    total: int = 0
    category: str = ""
    messages: list[Message] = []
    receipt: str = ""
    address: str = ""


class Renamed(BaseModel):
    number: int
    lines: list[Line]
    cents: int = 0
    category: str = ""
    messages: list[Message] = []
    receipt: str = ""
    address: str = ""


class Wider(Order):
    gift_note: str = ""


class Address(BaseModel):
    street: str


def script(request):
    """The model, which is a stand-in."""
    if "refund" in request.tools and not request.results:
        return calls(("stock", {"sku": "lamp"}), ("refund", {"cents": 300}))
    return "furniture"


def desk(change="", name="order", called=None):
    """`called` counts the calls of all that a replay must not run."""
    called = Counter() if called is None else called
    state = {"field renamed": Renamed, "field added": Wider}.get(change, Order)
    total = "cents" if change == "field renamed" else "total"
    version = 2 if change in ("field renamed", "node renamed") else 1
    order = Strategy(name, state, version=version, labels=lambda s: {"order": s.number})
    pricing = Strategy("pricing", Line)

    @pricing.node
    def price(line: Line):
        line.cents = line.count * (1_100 if change == "price" and line.sku == "desk" else 1_000)

    pricing.chain(START, price, END)

    def keep(s, lines):
        s.lines = lines

    lines = order.map("lines", pricing, over=lambda s: s.lines, into=keep, concurrency=2)

    @order.node(name="sum" if change == "node renamed" else "add_up", retries=change == "options")
    def add_up(s):
        cents = sum(line.cents for line in s.lines)
        if change == "refactored":
            cents = 0
            for line in s.lines:
                cents += line.cents
        setattr(s, total, cents - (change == "rounding"))

    @order.node
    def screen(s):
        if getattr(s, total) > 50_000 and change != "check removed":
            raise Fail("Too large.")

    classify = order.llm(
        "classify",
        model=Model("small", settings={"temperature": 1} if change == "settings" else {}),
        instructions="Name the category." if change != "prompt" else "Name one category.",
        prompt=lambda s: ", ".join(line.sku for line in s.lines),
        output="category",
    )

    @tool
    def stock(sku: str) -> int:
        called["stock"] += 1
        return 3

    def needs_a_yes(cents: int):
        return cents > (500 if change == "tool's approval" else 100)

    @tool.effect(approval=needs_a_yes)
    def refund(cents: int) -> str:
        called["refund"] += 1
        return "refunded"

    helper = order.agent("helper", model="large", instructions="Help.", tools=[stock, refund])

    @order.effect(undo=lambda s: called.update(["undo"]))
    def charge(s):
        called["charge"] += 1
        s.receipt = f"receipt {called['charge']}"

    @order.receive(Address)
    def address(s, message):
        s.address = message.street.upper() if change == "message" else message.street

    order.chain(START, lines, add_up, screen, classify)
    if change != "guard removed":
        review = order.approval(
            "review",
            question="Charge this?" if change != "options" else "May this be charged?",
            approvers=["bo"] if change == "approvers" else ["ada", "bo"],
            expires=timedelta(days=7),
            notify=lambda request: called.update(["notify"]),
            recheck=lambda s: called.update(["recheck"]),
        )
        most = 5_000 if change == "condition" else 2_000
        order.edge(classify, review, when=lambda s: getattr(s, total) > most)
        order.edge(review, charge)
    order.edge(classify, charge)
    order.chain(charge, helper, address, END)
    if change == "node renamed":
        order.migration(from_version=1, nodes={"add_up": "sum"})
    if change == "field renamed":

        @order.migration(from_version=1)
        def rename(s):
            return {"cents" if key == "total" else key: value for key, value in s.items()}

    return order


async def serve(run):
    """Takes an order to its end."""
    sent = False
    while not (status := await run.wait()).closed:
        assert status.status == "waiting", status.reason
        if status.approvals:
            await run.approve(by="ada")
        elif not sent:
            sent = await run.send(Address(street="1 Elm St"))
    return run


async def place(client, strategy, number=1, desks=2, **options):
    lines = [Line(sku="lamp", count=1), Line(sku="desk", count=desks)]
    first = Order(number=number, lines=lines, messages=[Message.user("The lamp is broken.")])
    return await client.start(strategy, first, id=f"{strategy.name}-{number}", **options)
