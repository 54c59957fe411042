"""A researcher that reads many sources at once, and writes one report from what it found.

perdure run examples/researcher.py --input '{"question": "What is a ledger?",
  "paths": ["README.md", "docs/agents.md", "docs/architecture.md"]}'
"""

import os
from pathlib import Path

from pydantic import BaseModel

from perdure import END, START, Budget, Strategy
from perdure.demo import CURRENT_MODEL

MODEL = os.environ.get("MODEL", CURRENT_MODEL)


class Source(BaseModel):
    question: str
    path: str
    text: str = ""
    facts: list[str] = []


class Research(BaseModel):
    question: str
    paths: list[str]
    facts: dict[str, list[str]] = {}
    report: str = ""


reader = Strategy("reader", Source)


@reader.node(retries=0)
def fetch(source: Source) -> None:
    source.text = Path(source.path).read_text()[:20_000]


extract = reader.llm(
    "extract",
    model=MODEL,
    prompt=lambda source: f"List the facts that bear on: {source.question}\n\n{source.text}",
    output="facts",
)
reader.chain(START, fetch, extract, END)


def collect(research: Research, sources: list[Source]) -> None:
    research.facts = {source.path: source.facts for source in sources}


researcher = Strategy("researcher", Research, budget=Budget(tokens=500_000))
read = researcher.map(
    "read",
    reader,
    over=lambda research: [Source(question=research.question, path=p) for p in research.paths],
    into=collect,
    concurrency=8,
    on_error="skip",  # One unreadable source does not stop the rest.
)
write = researcher.llm(
    "write",
    model=MODEL,
    instructions="Answer from the facts alone, and name the source of each.",
    prompt=lambda research: f"{research.question}\n\nFacts by source: {research.facts}",
    output="report",
)
researcher.chain(START, read, write, END)
