"""A block's entry and exit ride with the step before them, and change nothing else."""

import pytest
from pydantic import BaseModel

from perdure import END, START, Message, Strategy, tool
from perdure.testing import Harness
from tests.agents.scripts import calling
from tests.workflows.helpers import signal


class Chat(BaseModel):
    messages: list[Message] = []


class Turn(BaseModel):
    text: str


def activities(harness):
    events = (event for each in harness._server.executions.values() for event in each.history)
    names = (event.activity_task_scheduled_event_attributes.activity_type.name for event in events)
    return [name for name in names if name]
