"""The drawing of a run's graph, on a blank page under the console's own policy."""

import pytest
from playwright.async_api import expect
from temporalio.api.workflowservice.v1 import TerminateWorkflowExecutionRequest

from perdure.api.conditions import RANK
from perdure.api.path_taken import Drawing, GraphEdge, GraphNode
from tests.api.test_trail import assisting, at_rest, breaks, checks, drawn, invoice
from tests.console.blank_page import blank_page

pytestmark = pytest.mark.browser

PAGE = """
<link rel="stylesheet" href="graph.css">
<main><h1>Graph</h1><div class="panel" id="stage"></div></main>
"""
DRAW = """async ([graph, status]) => {
    const { drawGraph } = await import("./graph.js");
    stage.replaceChildren(drawGraph(graph, status));
}"""
SPILLS = """() => [...document.querySelectorAll("[data-node] text")].filter((text) => {
    const box = text.parentNode.querySelector("rect").getBoundingClientRect();
    return text.getBoundingClientRect().right > box.right;
}).map((text) => text.textContent)"""


@pytest.fixture
async def page(tab):
    with blank_page(PAGE) as url:
        yield await tab(url, width=360)


async def show(page, run):
    parts = await drawn(run), await run.status()
    await page.evaluate(DRAW, [part.model_dump(mode="json") for part in parts])


async def marks(page):
    found = "(all) => all.map((node) => [node.dataset.node, node.dataset.is])"
    return dict(await page.locator("[data-node]").evaluate_all(found))


async def test_each_node_says_its_own_condition_in_words(harness, page):
    await show(page, await at_rest(harness, invoice(), [1, *[-1] * 7]))
    price = page.locator('[data-node="lines/price"] .line')
    await expect(price).to_have_text(["step · 7 blocked", "lines[1]/price +6", "1 done"])
    named = ", ".join(f"lines[{index}]/price" for index in range(1, 6))
    await expect(page.locator(".notable li")).to_have_text([f"blocked: {named} and 2 more"])
    await page.get_by_text("The graph as text").click()
    text = page.locator(".as-text")
    await expect(text).to_contain_text(f"(step): 7 blocked ({named} and 2 more); 1 done.")
    await expect(text).to_contain_text("total (step): not reached. Onward to END: not taken.")

    run = await at_rest(harness, checks(breaks))
    await show(page, run)
    own = {"all": "blocked", "all/stock": "done", "all/fraud": "blocked", "all/legal": "waiting"}
    assert await marks(page) == own
    await harness.temporal.workflow_service.terminate_workflow_execution(
        TerminateWorkflowExecutionRequest(workflow_execution={"workflow_id": run.id})
    )
    await show(page, run)
    assert await marks(page) == dict.fromkeys(own, "canceled") | {"all/stock": "done"}

    nodes = [GraphNode(name=c, kind="node", visits=0, active=False, condition=c) for c in RANK]
    edge = {"source": "START", "on": None, "conditional": True, "taken": False}
    every = Drawing(nodes=nodes, edges=[GraphEdge(target=c, **edge) for c in RANK])
    await page.evaluate(DRAW, [every.model_dump(), {"status": "working"}])
    assert len({*await page.locator("[data-node] .line").all_text_contents()}) == len(RANK)
    assert await page.evaluate(SPILLS) == []


async def test_a_wide_graph_stays_readable_and_opens_where_the_run_stands(harness, page):
    run = await assisting(harness)
    await show(page, run)
    waiting = page.locator('[data-node="assist/tools/book.approval"]')
    fit = page.get_by_role("button", name="Fit to width")
    await waiting.evaluate("(node) => scrollBy(0, node.getBoundingClientRect().y - 300)")
    await expect(waiting).to_be_in_viewport(ratio=0.99)
    assert (await waiting.locator(".name").bounding_box())["height"] >= 11
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    assert await page.evaluate(SPILLS) == []

    await fit.click()
    await show(page, run)
    await expect(page.get_by_role("button", name="Enlarge")).to_be_visible()
    assert (await page.get_by_role("img").bounding_box())["width"] < 360
