from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, create_model

from perdure import END, START, Strategy
from perdure_strategies.state.merging import Merge


async def joined(harness, state, *branches):
    strategy = Strategy("s", type(state))
    nodes = [strategy.node(name=f"b{n}")(branch) for n, branch in enumerate(branches)]
    strategy.chain(START, strategy.parallel("all", *[f"b{n}" for n in range(len(nodes))]), END)
    return await harness.start(strategy, state)


def sets(value):
    return lambda state: setattr(state, "value", value)


@pytest.mark.parametrize(
    ("kind", "rule", "values", "expected"),
    [
        (int, Merge.sum, [10, 11, 11, 7], 9),
        (int, Merge.sum, [10, 10, 12], 12),
        (Decimal, Merge.sum, [Decimal("0.1")] + [Decimal("0.2")] * 2, Decimal("0.3")),
        (int | None, Merge.sum, [None, 1, 2], 3),
        (dict[str, int], Merge.sum, [{"a": 1}, {"a": 2}, {"a": 2, "b": 1}], {"a": 3, "b": 1}),
        (set[str], Merge.union, [{"a", "b"}, {"b", "c"}, {"a", "b", "d"}], {"b", "c", "d"}),
        (list[str], Merge.union, [["a"], ["a", "b"], ["a", "b", "c"]], ["a", "b", "c"]),
        (list[int], Merge.union, [[5, 5], [5, 5, 1], [5, 5, 2]], [5, 5, 1, 2]),
        (dict[str, int], Merge.union, [{}, {"a": 1}, {"b": 2}], {"a": 1, "b": 2}),
        (int, Merge(max), [9, 3, 5, 9], 5),
        (int, Merge(lambda before, a, b: a * b // before), [10, 20, 30], 60),
        (Annotated[int, AfterValidator(lambda n: n + 1)], Merge.sum, [0, 5, 5], 11),
    ],
)
async def test_a_merge_joins_what_the_branches_changed(
    harness, caplog, kind, rule, values, expected
):
    first, *left = values
    state = create_model("State", value=(Annotated[kind, rule], ...))(value=first)
    run = await joined(harness, state, *map(sets, left))
    assert (await run.result()).value == expected
    assert not caplog.records


class Costs(BaseModel):
    spent: Annotated[int, Merge.sum] = 0
    calls: int = 0


class Team(BaseModel):
    costs: Costs | None = Costs()
    by_name: dict[str, Annotated[int, Merge.sum]] = {}


async def test_a_merge_holds_at_any_depth_and_a_like_change_without_one_is_warned_of(
    harness, caplog
):
    def spend(team):
        team.costs.spent += 5
        team.costs.calls += 1
        team.by_name["ada"] = 2

    team = await (await joined(harness, Team(), spend, spend)).result()
    assert team == Team(costs=Costs(spent=10, calls=1), by_name={"ada": 4})
    [warning] = caplog.messages
    assert "'costs.calls'" in warning and "Merge.sum" in warning


async def test_a_merge_that_raises_blocks_the_run_and_names_its_field(harness):
    state = create_model("State", value=(Annotated[str, Merge.sum], "a"))()
    status = await (await joined(harness, state, sets("b"), sets("c"))).wait()
    assert status.status == "blocked"
    assert "The Merge of 'value' raised TypeError" in status.reason
