"""A planner that breaks a question about a folder into tasks, and replans as it learns.

perdure run examples/planner.py --input '{"folder": "docs",
  "question": "Which page is the longest, and what is it about?"}'
"""

import os
from pathlib import Path

from pydantic import BaseModel

from perdure import END, START, Plan, Strategy, ToolError, tool
from perdure.demo import CURRENT_MODEL


class Inquiry(BaseModel):
    folder: str
    question: str
    plan: Plan = Plan()


@tool
def list_files(inquiry: Inquiry) -> dict[str, int]:
    """Lists the folder's files, with the size of each in bytes."""
    files = sorted(path for path in Path(inquiry.folder).iterdir() if path.is_file())
    return {path.name: path.stat().st_size for path in files}


@tool
def read_file(name: str, inquiry: Inquiry) -> str:
    """Reads the start of one of the folder's files."""
    if name not in list_files(inquiry):
        raise ToolError(f"The folder has no file named {name}.")
    return Path(inquiry.folder, name).read_text(errors="replace")[:4_000]


planner = Strategy("planner", Inquiry)
solve = planner.planner(
    "solve",
    model=os.environ.get("MODEL", CURRENT_MODEL),
    goal=lambda inquiry: inquiry.question,
    tools=[list_files, read_file],
)
planner.chain(START, solve, END)
