"""What a yes is good for, where blocks, loops and edges meet it."""

import pytest

from perdure import END, START, Strategy
from tests.runs.helpers import Order, named, note


def paying(strategy, paid, name="pay"):
    strategy.effect(name=name)(lambda state: paid.append((state.amount, state.receipt)))
    return name


def inflating(strategy):
    strategy.node(name="inflate")(lambda state: setattr(state, "amount", 999))
    return "inflate"


def review(strategy, name="review", **options):
    return strategy.approval(name, question="Pay?", show=["amount"], **options)


async def approved(harness, strategy):
    """The run, and the requests that are open once all of its first ones have had a yes."""
    run = await harness.start(strategy, Order(amount=5))
    for request in (await run.wait()).approvals:
        assert (await run.approve(request.id)).accepted
    return run, (await run.wait()).approvals


@pytest.mark.parametrize("guards", [None, ["both/sub/pay"]])
async def test_a_value_that_changes_inside_a_parallel_branch_is_asked_about(harness, guards):
    body, strategy, paid = Strategy("body", Order), named(), []
    body.chain(START, inflating(body), paying(body, paid), END)
    both = strategy.parallel("both", strategy.subgraph("sub", body), paying(strategy, [], "quick"))
    strategy.chain(START, review(strategy, guards=guards), both, END)
    run, [again] = await approved(harness, strategy)
    assert (again.shown, paid) == ({"amount": 999}, [])
    await run.approve(again.id)
    await run.result()
    assert paid == [(999, None)]


@pytest.mark.parametrize("guards", [None, ["pay"]])
async def test_approvals_given_in_parallel_guard_what_comes_after(harness, guards):
    strategy, paid = named(), []
    both = strategy.parallel(
        "both", *(review(strategy, n, guards=guards) for n in ("legal", "cfo"))
    )
    strategy.chain(START, both, inflating(strategy), paying(strategy, paid), END)
    run, asked = await approved(harness, strategy)
    for node in ("both/legal", "both/cfo"):
        assert ([(each.node, each.shown) for each in asked], paid) == (
            [(node, {"amount": 999})],
            [],
        )
        await run.approve(asked[0].id)
        asked = (await run.wait()).approvals
    assert paid == [(999, None)]


async def test_a_yes_for_a_subgraph_is_used_up_by_one_pass(harness):
    body, strategy, paid = Strategy("body", Order), named(), []
    body.chain(START, paying(body, paid), paying(body, paid, "tip"), END)
    sub = strategy.subgraph("sub", body)
    strategy.chain(START, review(strategy, guards=[sub]), sub, sub)
    strategy.edge(sub, END, when=lambda state: len(paid) > 2)
    _, asked = await approved(harness, strategy)
    assert (len(asked), len(paid)) == (1, 2)


async def test_a_yes_that_was_asked_for_again_follows_the_approvals_edges(harness):
    strategy, paid = named(), []
    lead = review(strategy, "lead", recheck=lambda state: setattr(state, "amount", 90_000))
    strategy.chain(START, lead, paying(strategy, paid), END)
    strategy.edge(lead, cfo := review(strategy, "cfo"), when=lambda state: state.amount > 10_000)
    strategy.edge(cfo, "pay")
    run, [again] = await approved(harness, strategy)
    await run.approve(again.id)
    assert ((await run.wait()).at, paid) == (["cfo"], [])


@pytest.mark.parametrize(("amount", "outcome"), [(5, "accepted"), (999, "refused")])
async def test_an_unnamed_yes_is_refused_once_a_rollback_has_changed_the_request(
    harness, amount, outcome
):
    strategy = named()
    strategy.chain(START, note(strategy, "first"), review(strategy), END)
    run = await harness.start(strategy, Order(amount=5))
    await run.wait()
    await run.rollback("review", set={"amount": amount})
    await run.wait()
    assert (await run.approve()).outcome == outcome


async def test_what_recheck_refreshes_reaches_a_guarded_block_and_the_state(harness):
    body, strategy, paid = Strategy("body", Order), named(), []
    body.chain(START, paying(body, paid), END)
    gate = review(strategy, recheck=lambda state: setattr(state, "receipt", "fresh"))
    strategy.chain(START, gate, strategy.map("each", body, over=lambda state: [state]), END)
    run, _ = await approved(harness, strategy)
    assert ((await run.result()).receipt, paid) == ("fresh", [(5, "fresh")])
